// Uploads the images with bounded concurrency, and updates the page as their predictions arrive.
// An image record is {file, name}, and later also has `predictions`, a Map by model id, and `error`.
// All predictions on the page are from `catalog.models`: `syncModels` discards them when it replaces `catalog`.

import { fetchCatalog, fetchPredictions, hasToken, ModelsChangedError } from "./api.js";
import { createElement, getElement } from "./dom.js";
import { initializeDropzone } from "./dropzone.js";
import { formatCount, formatInteger } from "./format.js";
import { renderModelCard } from "./model-card.js";
import { renderPrediction } from "./prediction.js";
import { downloadCsv, ResultsTable } from "./table.js";
import { hidePreview, showPreview } from "./viewer.js";

const MAX_CONCURRENT_UPLOADS = 4;
const MAX_LISTED_SKIPPED = 1000;

let catalog, selectedImage;
let images = [];
let uploadQueue = [];
let skippedCount = 0;
const activeUploads = new Map(); // image record -> AbortController
const skippedList = document.querySelector("#skipped ul");
const table = new ResultsTable((image) => {
  selectImage(image);
  getElement("result").focus();
});

const isUploadable = (image) => image.file?.size <= catalog.max_body_bytes;
const getRetryableImages = () => images.filter((image) => !image.predictions && isUploadable(image));
const serializeModels = (models) => JSON.stringify(models?.map(({ id, name }) => [id, name]));
const showModelChange = (isVisible = true) => (getElement("model-change").hidden = !isVisible);
const ignoreError = () => {}; // for a background sync: the next upload reports the same error

/** Show `message` at the top of the page, or hide the element if `message` is "". */
function setPageError(message) {
  Object.assign(getElement("page-error"), { textContent: message, hidden: !message });
}

async function initializePage() {
  await syncModels();
  initializeDropzone(catalog, addFiles);
  if (hasToken()) getElement("choose-files").focus();
}

/** Fetch the server's models. If they differ from `catalog.models`, rebuild the page and upload every image again. */
async function syncModels() {
  const latestCatalog = await fetchCatalog();
  showModelChange(false);
  if (serializeModels(latestCatalog.models) === serializeModels(catalog?.models)) return;
  abortUploads();
  catalog = latestCatalog;
  const { models } = catalog;
  getElement("models").replaceChildren(...models.map(renderModelCard));
  getElement("downloads").replaceChildren(...models.map((model) => createElement("button",
    { onclick: () => downloadCsv(model, table.sortedImages) }, models.length > 1 ? `CSV of ${model.name}` : "Download CSV")));
  table.resetColumns(models);
  for (const image of images) enqueueImage(image);
  processQueue();
  if (selectedImage) selectImage(selectedImage);
}

function addFiles(records) {
  const { accepted = [], skipped = [] } = Object.groupBy(records, (record) => record.isSkipped ? "skipped" : "accepted");
  if (!images.length) syncModels().catch(ignoreError);
  skippedCount += skipped.length;
  skippedList.append(...skipped.slice(0, MAX_LISTED_SKIPPED - skippedList.children.length).map(({ name }) => createElement("li", name)));
  for (const image of accepted) {
    images.push(image);
    enqueueImage(image);
  }
  setPageError(accepted.length ? "" : "There are no images in what you dropped. Drop image files, or a directory that contains some.");
  processQueue();
  if (accepted.length) selectImage(accepted[0]);
}

/** Add a row without predictions for `image`. A record without `file` keeps the `error` from its directory scan. */
function enqueueImage(image) {
  image.predictions = null;
  if (isUploadable(image)) {
    image.error = "";
    uploadQueue.push(image);
  } else if (image.file) {
    image.error = `The file is larger than the limit of ${catalog.max_body_bytes / 1e6} MB. Save a smaller version.`;
  }
  table.addRow(image);
}

function processQueue() {
  while (uploadQueue.length && activeUploads.size < MAX_CONCURRENT_UPLOADS) predictImage(uploadQueue.shift());
  table.reorderRows();
  updateToolbar();
}

async function predictImage(image) {
  const controller = new AbortController();
  activeUploads.set(image, controller);
  const { predictions, error } = await fetchPredictions(image, catalog.models, controller.signal).then(
    (predictions) => ({ predictions }), (error) => ({ error }));
  const hasModelChange = error instanceof ModelsChangedError;
  // With no prediction to keep, switch to the new models immediately. `syncModels` aborts this upload and repeats it.
  if (hasModelChange && !images.some((other) => other.predictions && !other.error)) await syncModels().catch(ignoreError);
  if (controller.signal.aborted) return;
  activeUploads.delete(image);
  updateImage(image, { predictions, error: error ? error.message : [...predictions.values()][0].error });
  if (hasModelChange) {
    showModelChange();
    for (const queuedImage of uploadQueue.splice(0)) updateImage(queuedImage, { error: error.message });
  }
  processQueue();
}

function updateImage(image, fields) {
  table.updateRow(Object.assign(image, fields));
  if (image === selectedImage) selectImage(image);
}

function abortUploads() {
  for (const controller of activeUploads.values()) controller.abort();
  for (const image of [...activeUploads.keys(), ...uploadQueue]) updateImage(image, { error: "Stopped before the server responded." });
  activeUploads.clear();
  uploadQueue = [];
}

/** Update the status text, the progress bar, and the visibility of the buttons and sections. */
function updateToolbar() {
  const pendingCount = uploadQueue.length + activeUploads.size;
  const formatSuffix = (count, label) => count ? ` · ${formatInteger(count)} ${label}` : "";
  const isEmpty = !images.length && !skippedCount;
  const isOutOfDistribution = (image) => image.predictions && [...image.predictions.values()].some(({ unfamiliar }) => unfamiliar);
  const summary = pendingCount ? `${formatInteger(images.length - pendingCount)} of ${formatInteger(images.length)} done`
    : formatCount(images.length, "file") + formatSuffix(images.filter(isOutOfDistribution).length, "out-of-distribution")
      + formatSuffix(images.filter((image) => image.error).length, "failed");
  getElement("status").textContent = isEmpty ? "" : summary + formatSuffix(skippedCount, "skipped");
  getElement("skipped").hidden = !skippedCount;
  getElement("skipped-limit").textContent = skippedCount > MAX_LISTED_SKIPPED ? ` (the first ${formatInteger(MAX_LISTED_SKIPPED)})` : "";
  Object.assign(getElement("progress"), { max: images.length || 1, value: images.length - pendingCount, hidden: !pendingCount });
  getElement("stop").hidden = !pendingCount;
  getElement("retry").hidden = pendingCount > 0 || !getRetryableImages().length;
  getElement("downloads").hidden = pendingCount > 0 || !images.length;
  getElement("clear").hidden = pendingCount > 0 || isEmpty;
  getElement("results-table").hidden = getElement("image-navigation").hidden = images.length < 2;
  getElement("result").hidden = !images.length;
  getElement("dropzone").classList.toggle("compact", images.length > 0);
}

function selectImage(image) {
  const { models } = catalog;
  selectedImage = image;
  table.selectRow(image);
  getElement("result-name").textContent = image.name;
  const container = getElement("predictions");
  if (image.predictions && !image.error) {
    container.replaceChildren(...models.map((model) => renderPrediction(model, image.predictions.get(model.id), models.length > 1)));
    showPreview(image, models, showModelChange);
  } else {
    container.replaceChildren(image.error ? createElement("p.error", { role: "alert" }, image.error) : createElement("p.muted", "Waiting for the model…"));
    hidePreview();
  }
}

function moveSelection(offset) {
  const { sortedImages } = table;
  selectImage(sortedImages.at((sortedImages.indexOf(selectedImage) + offset) % sortedImages.length));
}

function retryUploads() {
  setPageError("");
  showModelChange(false);
  uploadQueue = getRetryableImages().filter((image) => !activeUploads.has(image));
  for (const image of uploadQueue) updateImage(image, { error: "" });
  processQueue();
  getElement("result").focus({ preventScroll: true });
}

getElement("previous").onclick = () => moveSelection(-1);
getElement("next").onclick = () => moveSelection(1);
getElement("stop").onclick = () => {
  abortUploads();
  updateToolbar();
  getElement("retry").focus();
};
getElement("retry").onclick = retryUploads;
getElement("rerun").onclick = () => syncModels().then(retryUploads, (error) => setPageError(error.message));
getElement("clear").onclick = () => {
  [images, selectedImage, skippedCount] = [[], null, 0];
  table.clearRows();
  skippedList.replaceChildren();
  setPageError("");
  showModelChange(false);
  hidePreview();
  updateToolbar();
  getElement("choose-files").focus();
  syncModels().catch(ignoreError);
};
initializePage().catch((error) => setPageError(error.message));
