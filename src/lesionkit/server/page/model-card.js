// The card that shows a model's metrics on its own test split.

import { createElement } from "./dom.js";
import { formatCount, formatPercent, formatPercentRange, getFullName, isClassifier } from "./format.js";

const METRIC_NAMES = { balanced_accuracy: "balanced accuracy", jaccard: "mean Jaccard" };
const JACCARD_NOTE = "Jaccard is the overlap with the ground-truth mask, from 0 (none) to 1 (exact).";

export function renderModelCard(model) {
  const metric = model.test.headline;
  const { value } = model.test[metric];
  const valueText = metric === "balanced_accuracy" || value === null ? formatPercent(value, 1) : value.toFixed(3);
  return createElement("section.card",
    createElement("p.section-label", "Test results"),
    createElement("h2", `Model ${model.name}`),
    createElement("p.muted", `Task ${model.task} · ${model.architecture} · id ${model.id.slice(0, 8)}`),
    createElement("p.primary-metric", createElement("b", valueText), ` ${METRIC_NAMES[metric] ?? metric.replaceAll("_", " ")} on its own test split`),
    createElement("p", model.summary),
    isClassifier(model) && renderClassTable(model),
    createElement("ul.muted", [...metric === "jaccard" ? [JACCARD_NOTE] : [], ...model.notes].map((note) => createElement("li", note))),
  );
}

function renderClassTable(model) {
  const renderCell = ({ value, low, high }) => createElement("td.numeric", formatPercent(value), createElement("small", formatPercentRange(low, high)));
  const rows = model.classes.map((className) => {
    const { images: imageCount, recall, specificity } = model.test.per_class[className];
    const prefix = getFullName(model, className) === className ? "" : `${className} · `; // the notes and the CSV use `className`
    const header = createElement("th", { scope: "row" }, getFullName(model, className), createElement("small", prefix + formatCount(imageCount, "image")));
    return createElement("tr", header, renderCell(recall), renderCell(specificity));
  });
  return createElement("table",
    createElement("caption.muted", "With 95% confidence intervals. Other cameras and clinics may give worse results."),
    createElement("thead", createElement("tr", ["Class", "Sensitivity", "Specificity"].map((title, index) => createElement(index ? "th.numeric" : "th", title)))),
    createElement("tbody", rows),
  );
}
