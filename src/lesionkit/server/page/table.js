// The sortable table with one row per image, and its CSV download.

import { createElement, createOption, getElement } from "./dom.js";
import { formatFullNames, formatPercent, formatProbability, getFullName, isClassifier, isSegmenter } from "./format.js";

const collator = new Intl.Collator(undefined, { numeric: true });

export class ResultsTable {
  #rows = new Map(); // image record -> {element, cells}
  #sortState = null; // {columnIndex, sign}
  #body = document.querySelector("#results-table tbody");

  /** `onSelect` is called with the image record of a clicked row. */
  constructor(onSelect) {
    this.onSelect = onSelect;
  }

  /** Remove all rows and build the columns of `models`. */
  resetColumns(models) {
    this.clearRows();
    this.#sortState = null;
    getElement("table-options").replaceChildren();
    this.columns = [{ title: "File" }, ...models.flatMap((model) => this.#createColumns(model, models))];
    const headers = this.columns.map(({ title, modelName, isNumeric }, index) => createElement(isNumeric ? "th.numeric" : "th", { scope: "col" },
      createElement("button", { onclick: () => this.#sortByColumn(index, headers) }, title, modelName && createElement("small", modelName))));
    document.querySelector("#results-table thead").replaceChildren(createElement("tr", headers));
  }

  /** The image records in row order. Rows without a sort key come last. */
  get sortedImages() {
    const images = [...this.#rows.keys()];
    if (!this.#sortState) return images;
    const { columnIndex, sign } = this.#sortState;
    const getSortKey = (image) => this.#rows.get(image).cells[columnIndex].sortKey;
    const compareKeys = this.columns[columnIndex].isNumeric ? (a, b) => a - b : collator.compare;
    const { keyed = [], unkeyed = [] } = Object.groupBy(images, (image) => getSortKey(image) === undefined ? "unkeyed" : "keyed");
    return [...keyed.sort((a, b) => sign * compareKeys(getSortKey(a), getSortKey(b))), ...unkeyed];
  }

  addRow(image) {
    const header = createElement("th", { scope: "row" }, createElement("button", image.name));
    const element = createElement("tr", { onclick: () => this.onSelect(image) }, header);
    this.#rows.set(image, { element });
    this.updateRow(image);
    this.#body.append(element);
  }

  updateRow(image) {
    const row = this.#rows.get(image);
    const modelColumns = this.columns.slice(1);
    row.cells = [{ sortKey: image.name }, ...modelColumns.map((column) => computeCell(column, image))];
    while (row.element.cells.length > 1) row.element.deleteCell(-1);
    row.element.append(...image.predictions && !image.error
      ? row.cells.slice(1).map(({ text, cssClass = "" }, index) => createElement(`td${cssClass}${modelColumns[index].isNumeric ? ".numeric" : ""}`, text))
      : [createElement(image.error ? "td.failed" : "td.muted", { colSpan: modelColumns.length }, image.error || "Waiting…")]);
  }

  /** Move only the rows that are out of order, because a moved row loses keyboard focus. */
  reorderRows() {
    let cursor = this.#body.firstChild;
    for (const { element } of this.sortedImages.map((image) => this.#rows.get(image))) {
      if (element === cursor) cursor = cursor.nextSibling;
      else this.#body.insertBefore(element, cursor);
    }
  }

  /** Highlight the row of `image` and scroll it into view. */
  selectRow(image) {
    this.#body.querySelector("[aria-current]")?.removeAttribute("aria-current");
    const row = this.#rows.get(image).element;
    const container = this.#body.closest(".scroll-container");
    row.setAttribute("aria-current", "true");
    const minScrollTop = row.offsetTop + row.offsetHeight - container.clientHeight;
    container.scrollTop = Math.min(Math.max(container.scrollTop, minScrollTop), row.offsetTop - this.#body.offsetTop);
  }

  clearRows() {
    this.#rows.clear();
    this.#body.replaceChildren();
  }

  #sortByColumn(columnIndex, headers) {
    const initialSign = this.columns[columnIndex].isNumeric ? -1 : 1;
    this.#sortState = { columnIndex, sign: this.#sortState?.columnIndex === columnIndex ? -this.#sortState.sign : initialSign };
    for (const header of headers) header.removeAttribute("aria-sort");
    headers[columnIndex].setAttribute("aria-sort", this.#sortState.sign > 0 ? "ascending" : "descending");
    this.reorderRows();
    this.#body.closest(".scroll-container").scrollTop = 0;
  }

  #createColumns(model, models) {
    const modelName = models.filter((other) => isSegmenter(other) === isSegmenter(model)).length > 1 && model.name;
    const columns = isClassifier(model) ? createClassColumns(model, this.#addClassSelect(model, modelName))
      : isSegmenter(model) ? createAreaColumns(model) : [{ title: "Decision", getCell: ({ prediction }) => createTextCell(prediction) }];
    return columns.map((column, index) => ({ ...column, modelName, modelId: model.id, isFirstOfModel: index === 0 }));
  }

  /** Add the <select> for the class in the probability column. Return a getter of that class, which is "" for the decision. */
  #addClassSelect(model, modelName) {
    const select = createElement("select", createOption("the decision", ""), model.classes.map((name) => createOption(getFullName(model, name), name)));
    select.onchange = () => {
      for (const image of this.#rows.keys()) this.updateRow(image);
      this.reorderRows();
    };
    getElement("table-options").append(createElement("label", modelName ? `${modelName}: probability of ` : "Show the probability of ", select));
    return () => select.value;
  }
}

function computeCell(column, image) {
  const prediction = image.predictions?.get(column.modelId);
  if (!prediction || prediction.error) return {};
  if (prediction.unfamiliar) return column.isFirstOfModel ? { text: "Out-of-distribution", cssClass: ".ood" } : {};
  return column.getCell(prediction);
}

const createTextCell = (text) => ({ text, sortKey: text });

function createAreaColumns(model) {
  return model.classes.slice(1).map((className) => ({
    title: model.classes.length > 2 ? `Area of ${getFullName(model, className)}` : "Area",
    isNumeric: true,
    getCell: ({ areas, prediction }) => areas ? { text: formatPercent(areas[className].share, 1), sortKey: areas[className].share } : { text: prediction },
  }));
}

function createClassColumns(model, getSelectedClass) {
  const getProbabilityCell = ({ probabilities, labels }) => {
    const values = (getSelectedClass() ? [getSelectedClass()] : labels).map((className) => probabilities[className]);
    return values.length ? { text: values.map(formatProbability).join("; "), sortKey: Math.max(...values) } : {};
  };
  const getSetSizeCell = ({ conformal_set: { length } }) => ({ text: `${length} of ${model.classes.length}`, sortKey: length });
  return [
    { title: "Decision", getCell: ({ labels }) => createTextCell(formatFullNames(model, labels)) },
    { title: "Probability", isNumeric: true, getCell: getProbabilityCell },
    ...model.coverage === null ? [] : [{ title: "Conformal set", isNumeric: true, getCell: getSetSizeCell }],
  ];
}

/** The server formats each line as `lesionkit predict` does. Only the line of an image without predictions is built here. */
export function downloadCsv(model, images) {
  const escapeField = (text) => `"${text.replace(/^(?='*(\s*[=+\-@]|[\t\r\n]))/, "'").replaceAll('"', '""')}"`;
  const separators = ",".repeat(model.csv_header.replace(/"[^"]*"/g, "").split(",").length - 1);
  const lines = images.map((image) => image.predictions?.get(model.id).csv ?? `${escapeField(image.name)}${separators}${escapeField(image.error)}\r\n`);
  const text = model.csv_header + lines.join("");
  const byteOrderMark = /[^\0-\x7f]/.test(text) ? "\ufeff" : ""; // without it, Excel does not decode UTF-8
  const href = URL.createObjectURL(new Blob([byteOrderMark, text], { type: "text/csv" }));
  createElement("a", { href, download: `${model.name}-predictions.csv` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
