// Rendering of one model's prediction for one image.

import { createElement } from "./dom.js";
import { formatCount, formatFullNames, formatInteger, formatPercent, formatPercentRange, formatProbability, getFullName, isClassifier, isMultilabel } from "./format.js";

export function renderPrediction(model, prediction, shouldShowModelName) {
  const title = prediction.areas ? "Segmented area" : "The model's decision";
  const render = prediction.unfamiliar ? renderOodWarning : prediction.areas ? renderAreas : renderDecision;
  const heading = createElement("h3.section-label", title, shouldShowModelName && createElement("span", ` · ${model.name}`));
  return createElement("article", heading, render(model, prediction));
}

function renderOodWarning() {
  return createElement("div.warning.ood-warning",
    createElement("b", "No prediction: this image is out-of-distribution"),
    createElement("p", "It is unlike the model's training images, so a prediction would be meaningless. " +
      "Check that it is the right type of image, in focus and well lit."),
  );
}

function renderAreas(model, prediction) {
  return Object.entries(prediction.areas).map(([className, area]) => createElement("p.area",
    createElement("b", formatPercent(area.share, 1)), ` of the image is ${getFullName(model, className)}`,
    createElement("small", `${formatInteger(area.pixels)} pixels. The scale is unknown, so there is no size in millimeters.`),
  ));
}

function renderDecision(model, prediction) {
  if (!isClassifier(model)) return createElement("p.decision", prediction.prediction);
  return [
    createElement("p.decision", prediction.labels.length ? formatFullNames(model, prediction.labels) : "None of the labels"),
    prediction.labels.map((className) => renderReliability(model, prediction, className)),
    prediction.prediction !== prediction.most_probable && createElement("p.warning", describeDecisionPolicy(model, prediction)),
    renderConformalSet(model, prediction),
    createElement("h4", isMultilabel(model) ? "Probability of each label" : "Probabilities"),
    renderProbabilityBars(model, prediction),
    createElement("p.muted", "They assume the class distribution of the model's own data."),
  ].flat();
}

/** Render the probability of the predicted class `className`, and the test precision of comparable decisions. */
function renderReliability(model, prediction, className) {
  const subject = prediction.labels.length > 1 ? `Probability of ${getFullName(model, className)}` : "Probability";
  return createElement("p.reliability",
    `${subject} for this image: `, createElement("b", formatProbability(prediction.probabilities[className])), ". ",
    renderPrecisionBin(model, prediction, className),
  );
}

function renderPrecisionBin(model, prediction, className) {
  if (!model.test.precision_bins) return "This model does not store how often such decisions were correct.";
  if (!Object.hasOwn(prediction.precision_bins, className)) return "Too few test images were comparable to estimate how often such a decision is correct.";
  const bin = prediction.precision_bins[className];
  // For a multi-label model, or if `min_probability` >= 0.5, the range implies whether the class is the most probable one.
  const rankClause = isMultilabel(model) || bin.min_probability >= 0.5 ? ""
    : bin.most_probable ? ", with no class more probable," : ", with another class more probable,";
  return [
    `On the test images, this decision at a probability of ${formatPercentRange(bin.min_probability, bin.max_probability)}${rankClause} was correct `,
    createElement("b", formatPercent(bin.precision.value)),
    ` of the time (${formatCount(bin.images, "image")}; 95% confidence interval ${formatPercentRange(bin.precision.low, bin.precision.high)}).`,
  ];
}

/** Return the reason why the decision differs from `prediction.most_probable`. */
function describeDecisionPolicy(model, prediction) {
  if (isMultilabel(model)) return "Each label has its own threshold, so the decision is not simply those above 50%.";
  const operatingPoint = model.test.operating_point;
  const reason = operatingPoint && [prediction.prediction, prediction.most_probable].includes(operatingPoint.class)
    ? `has its own threshold for ${getFullName(model, operatingPoint.class)}`
    : model.decision === "balanced" ? "favors rare classes, so that fewer of them are missed" : "follows the model's raw scores";
  return `${getFullName(model, prediction.most_probable)} is more probable. The decision rule ${reason}.`;
}

function renderConformalSet(model, { conformal_set: conformalSet }) {
  if (!conformalSet) return createElement("p.muted", "This model gives no conformal set: it had too few validation images.");
  const coverage = `${+(100 * model.coverage).toFixed(2)}%`;
  const guarantee = isMultilabel(model) ? `${coverage} of the true labels` : `the true class ${coverage} of the time`;
  return [
    createElement("h4", `Conformal set: ${conformalSet.length} of ${model.classes.length} classes`),
    createElement("ul.conformal-set", conformalSet.map((className) => createElement("li", getFullName(model, className)))),
    createElement("p.muted", `Conformal sets are calibrated to contain ${guarantee}, so the other classes are not ruled out.`),
  ];
}

function renderProbabilityBars(model, prediction) {
  const sortedEntries = Object.entries(prediction.probabilities).sort((a, b) => b[1] - a[1]);
  return createElement("ul.probabilities", sortedEntries.map(([className, probability]) => {
    const fill = createElement("i");
    fill.style.width = `${100 * probability}%`;
    const cssClass = prediction.labels.includes(className) ? ".predicted" : prediction.conformal_set?.includes(className) ? ".in-conformal-set" : "";
    return createElement(`li${cssClass}`, createElement("span.class-name", getFullName(model, className)),
      createElement("span.probability", formatProbability(probability)), createElement("span.bar", fill));
  }));
}
