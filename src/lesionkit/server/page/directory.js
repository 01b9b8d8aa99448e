// Scanning of a dropped directory for images. The file filter is that of `lesionkit predict`, and comes from /models.

const matchesName = (pattern, entry) => new RegExp(`^(?:${pattern})$`, "s").test(entry.name.toLowerCase());
const hasSuffix = (suffixes, entry) => suffixes.some((suffix) => entry.name.toLowerCase().endsWith(suffix));

/** Return {file, name} for each image below `directory`, {name, error} if it is unreadable, otherwise {name, isSkipped}. */
export function scanDirectory(directory, catalog) {
  return scanEntry(directory, catalog, matchesName(catalog.file_filter.system_name_pattern, directory));
}

async function scanEntry(entry, catalog, isIgnored) {
  const name = entry.fullPath.slice(1);
  const createErrorResult = (message) => [isIgnored ? { name, isSkipped: true } : { name, error: message }];
  // Chromium gives a name that is not UTF-8 as "", so the entry's path is that of its parent directory.
  if (!entry.name) return createErrorResult(`A name in ${name} is not UTF-8, so the browser cannot open it. Rename it.`);
  try {
    if (entry.isFile) {
      const file = !isIgnored && await openIfImage(entry, catalog);
      return [file ? { file, name } : { name, isSkipped: true }];
    }
    const results = [];
    for (const child of await listEntries(entry)) {
      const isChildIgnored = isIgnored || matchesName(catalog.file_filter.ignored_name_pattern, child);
      results.push(await scanEntry(child, catalog, isChildIgnored));
    }
    return results.flat();
  } catch (error) {
    if (!(error instanceof DOMException)) throw error;
    return createErrorResult(`Cannot read ${name}. Check its permissions, and drop it again.`);
  }
}

async function listEntries(directory) {
  const reader = directory.createReader();
  const entries = [];
  for (let chunk; (chunk = await new Promise((...callbacks) => reader.readEntries(...callbacks))).length; ) entries.push(...chunk);
  return entries.sort((a, b) => a.name.localeCompare(b.name));
}

/** Return the File of `entry` if it has an image suffix or signature. The signature is checked without an upload. */
async function openIfImage(entry, { image_suffixes: imageSuffixes, file_filter: filter }) {
  if (hasSuffix(filter.excluded_suffixes, entry)) return null;
  const file = await new Promise((...callbacks) => entry.file(...callbacks));
  if (hasSuffix(imageSuffixes, entry)) return file;
  const header = new Uint8Array(await file.slice(0, filter.signature_bytes).arrayBuffer());
  return new RegExp(`^(?:${filter.signature_pattern})`, "s").test(String.fromCharCode(...header)) ? file : null;
}
