// The preview of the selected image, with its heat map and outline overlays. They are fetched for one image at a time.

import { fetchExplanation, ModelsChangedError } from "./api.js";
import { createElement, createOption, getElement } from "./dom.js";
import { getFullName, isSegmenter } from "./format.js";

const HEAT_MAP_CAPTION = "Blue through green to yellow marks what raised the model's score, which need not be disease. " +
  "Set the opacity to zero to see the image's own colors.";
const CONSTANT_HEAT_MAP_CAPTION = "There is no heat map for this class: no region scored higher than the rest.";
const EXPORT_CAPTION = "An exported model gives no heat map. Serve its run directory to get one.";

let controller = new AbortController();

export function hidePreview() {
  controller.abort();
  getElement("viewer").hidden = true;
  getElement("preview").replaceChildren();
}

/** Show `image` with the overlays of `models`. Call `onModelsChanged` if the server no longer has them. */
export async function showPreview(image, models, onModelsChanged) {
  hidePreview();
  const { signal } = (controller = new AbortController());
  const [preview, caption] = [getElement("preview"), getElement("preview-caption")];
  getElement("viewer").hidden = false;
  getElement("overlay-controls").hidden = true;
  caption.textContent = "Loading the preview…";

  const tryFetchExplanation = async (selectedModels, className) => {
    try {
      return await fetchExplanation(image, selectedModels, signal, className);
    } catch (error) {
      if (signal.aborted) return;
      caption.textContent = `The preview could not be loaded. ${error.message}`;
      if (error instanceof ModelsChangedError) onModelsChanged();
    }
  };
  const explanation = await tryFetchExplanation(models);
  if (!explanation || signal.aborted) return;

  const heatMapElement = createElement("img.heat-map", { alt: "Heat map", hidden: true, draggable: false });
  const heatMaps = explanation.overlays.filter((overlay) => overlay.kind === "heat map");
  const targets = models.filter((model) => heatMaps.some((overlay) => overlay.model_id === model.id && model.classes.includes(overlay.class_name)))
    .flatMap((model) => model.classes.map((className) => ({ model, className })));
  const outlineElements = explanation.overlays.filter((overlay) => overlay.kind === "outline")
    .map((overlay) => createElement("img.outline", { src: overlay.picture, alt: `Outline by ${overlay.model}`, draggable: false }));
  preview.replaceChildren(createElement("img", { src: explanation.preview, alt: image.name, draggable: false }), heatMapElement, ...outlineElements);
  getElement("overlay-controls").hidden = false;
  getElement("outline-control").hidden = !outlineElements.length;
  getElement("opacity-control").hidden = !heatMaps.length;
  getElement("heat-map-control").hidden = !targets.length;
  caption.textContent = !heatMaps.length && models.some((model) => !isSegmenter(model) && !model.heat_maps) ? EXPORT_CAPTION : "";
  if (!heatMaps.length) return;

  const showHeatMap = (overlay) => {
    heatMapElement.hidden = getElement("opacity").disabled = !overlay.picture;
    if (overlay.picture) heatMapElement.src = overlay.picture;
    caption.textContent = overlay.picture ? HEAT_MAP_CAPTION : CONSTANT_HEAT_MAP_CAPTION;
  };
  const select = getElement("heat-map-class");
  select.replaceChildren(...targets.map(({ model, className }, index) =>
    createOption(getFullName(model, className) + (heatMaps.length > 1 ? ` · ${model.name}` : ""), index)));
  select.value = targets.findIndex(({ model, className }) => model.id === heatMaps[0].model_id && className === heatMaps[0].class_name);
  select.onchange = async () => {
    const requestedIndex = select.value;
    heatMapElement.hidden = true;
    const classExplanation = await tryFetchExplanation([targets[requestedIndex].model], targets[requestedIndex].className);
    if (classExplanation && !signal.aborted && select.value === requestedIndex) showHeatMap(classExplanation.overlays[0]);
  };
  showHeatMap(heatMaps[0]);
}

function updateOverlayStyles() {
  getElement("preview").style.setProperty("--heat-map-opacity", getElement("opacity").value / 100);
  getElement("preview").classList.toggle("no-outline", !getElement("outline").checked);
}

getElement("opacity").oninput = getElement("outline").onchange = updateOverlayStyles;
updateOverlayStyles();
