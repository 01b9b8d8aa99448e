// Image input: the file chooser, and files or directories dropped anywhere on the page.

import { scanDirectory } from "./directory.js";
import { getElement } from "./dom.js";

const createImageRecord = (file) => ({ file, name: file.name });

/** Call `onFiles` with records in the format that `scanDirectory` returns. A file given directly is never skipped. */
export function initializeDropzone(catalog, onFiles) {
  const fileInput = getElement("file-input");
  fileInput.accept = ["image/*", ...catalog.image_suffixes].join(",");
  getElement("choose-files").onclick = () => fileInput.click();
  fileInput.onchange = () => {
    if (fileInput.files.length) onFiles([...fileInput.files].map(createImageRecord));
    fileInput.value = ""; // otherwise choosing the same file again fires no change event
  };

  const setHighlight = (isHighlighted) => getElement("dropzone").classList.toggle("drag-over", isHighlighted);
  document.ondragover = (event) => {
    event.preventDefault();
    setHighlight(true);
  };
  document.ondragleave = () => setHighlight(false);
  document.ondrop = async (event) => {
    event.preventDefault();
    setHighlight(false);
    const items = [...event.dataTransfer.items].filter((item) => item.kind === "file");
    const pendingScans = items.map((item) => {
      const entry = item.webkitGetAsEntry();
      return entry?.isDirectory ? scanDirectory(entry, catalog) : [createImageRecord(item.getAsFile())];
    });
    onFiles((await Promise.all(pendingScans)).flat());
  };
  getElement("dropzone").hidden = false;
}
