// What the filter boxes match. Case is ignored.

const KIND = /^(queue|topic):/;

/**
 * Matches a row that has the text in any field, where `*` stands for any characters. But if the text
 * is a pattern, such as `orders.*` or `queue:dlq.>`, it matches the destinations that it overlaps.
 * @param {string} typed
 * @returns {(destination: string, ...others: string[]) => boolean}
 */
export function matcher(typed) {
  const text = typed.toLowerCase();
  const words = wordsOf(text);
  const isPattern = words.includes("*") || words.at(-1) === ">";
  const pieces = isPattern ? [text] : text.split("*");
  return (destination, ...others) =>
    (isPattern && overlaps(text, destination.toLowerCase())) ||
    [destination, ...others].some((field) => hasInOrder(field.toLowerCase(), pieces));
}

/** @param {string} name */
const wordsOf = (name) => name.replace(KIND, "").split(".");

/** @param {string} text @param {string[]} pieces */
function hasInOrder(text, pieces) {
  let end = 0;
  return pieces.every((piece) => {
    const start = text.indexOf(piece, end);
    end = start + piece.length;
    return start >= 0;
  });
}

/**
 * Whether some destination matches both. With no `queue:` or `topic:`, the pattern stands for either.
 * @param {string} pattern
 * @param {string} name
 */
export function overlaps(pattern, name) {
  if (name === "" || !name.startsWith(KIND.exec(pattern)?.[0] ?? "")) return false;
  const [ours, theirs] = [wordsOf(pattern), wordsOf(name)];
  for (const [place, word] of ours.entries()) {
    const other = theirs[place];
    if (other === undefined) return false;
    if (word === ">" || other === ">") return true;
    if (word !== other && word !== "*" && other !== "*") return false;
  }
  return ours.length === theirs.length;
}
