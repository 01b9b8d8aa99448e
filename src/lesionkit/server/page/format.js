// Predicates on a model from /models, and formatting of class names and numbers.

export const isSegmenter = (model) => model.target_type === "mask";
export const isMultilabel = (model) => model.target_type === "multi_label";
/** Whether the model was scored on its decision for each class. Of any other model, the page shows areas or plain text. */
export const isClassifier = (model) => !isSegmenter(model) && Boolean(model.test.per_class?.[model.classes[0]]?.recall);
export const getFullName = (model, className) => model.full_names[model.classes.indexOf(className)];
export const formatFullNames = (model, classNames) => classNames.map((name) => getFullName(model, name)).join("; ") || "None";
export const formatInteger = (value) => value.toLocaleString("en");
export const formatCount = (count, noun) => `${formatInteger(count)} ${noun}${count === 1 ? "" : "s"}`;

/** Format `probability` as a percentage that is never rounded to 0% or 100%. */
export function formatProbability(probability) {
  return probability < 0.001 ? "<0.1%" : probability > 0.999 ? ">99.9%" : formatPercent(probability, 1);
}

export function formatPercent(fraction, decimalPlaces = 0) {
  return fraction === null ? "–" : `${(100 * fraction).toFixed(decimalPlaces)}%`;
}

export const formatPercentRange = (low, high) => (low === null ? "" : `${(100 * low).toFixed()}–${formatPercent(high)}`);
