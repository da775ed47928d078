// Places a tree with its centre in the middle and its branches to both sides. Each leaf has a row,
// so no name or rate can cover another, however many brokers there are.

/** @typedef {{name: string, parent: Place | null, children: Place[], leaves: number, column: number, row: number}} Place */

/**
 * @param {string[]} names
 * @param {{from: string, to: string}[]} links Those that would close a loop are passed over.
 * @param {string} root A removed site has no link to this one, and is placed beside it.
 * @returns {{places: Place[], links: Set<object>}} Columns and rows count from the centre.
 */
export function layOut(names, links, root) {
  /** @type {Map<string, string[]>} */
  const neighbours = new Map(names.map((name) => [name, []]));
  /** @type {Set<object>} */
  const used = new Set();
  for (const link of links) {
    if (used.size === names.length - 1) break;
    if (span(link.from, neighbours).some((place) => place.name === link.to)) continue;
    neighbours.get(link.from)?.push(link.to);
    neighbours.get(link.to)?.push(link.from);
    used.add(link);
  }
  const placed = new Set(span(root, neighbours).map((place) => place.name));
  for (const name of names) {
    if (placed.has(name)) continue;
    for (const place of span(name, neighbours)) placed.add(place.name);
    neighbours.get(root)?.push(name);
    neighbours.get(name)?.push(root);
  }
  const places = span(centre(names[0] ?? "", neighbours), neighbours);
  for (const place of places.toReversed()) {
    place.leaves = Math.max(1, leaves(place.children));
  }
  const branches = places[0]?.children ?? [];
  let split = 0;
  while (2 * leaves(branches.slice(0, split)) + (branches[split]?.leaves ?? 0) < leaves(branches)) {
    split += 1;
  }
  stack(branches.slice(0, split), -1, 0);
  stack(branches.slice(split), 1, 0);
  return { places, links: used };
}

/** @param {Place[]} places */
function leaves(places) {
  return places.reduce((sum, place) => sum + place.leaves, 0);
}

/** @param {Place[]} siblings @param {number} column @param {number} middle */
function stack(siblings, column, middle) {
  let top = middle - leaves(siblings) / 2;
  for (const place of siblings) {
    place.column = column;
    place.row = top + place.leaves / 2;
    stack(place.children, column + Math.sign(column), place.row);
    top += place.leaves;
  }
}

/**
 * All that can be reached from `root`, nearest first.
 * @param {string} root
 * @param {Map<string, string[]>} neighbours
 */
function span(root, neighbours) {
  /** @type {(name: string, parent: Place | null) => Place} */
  const place = (name, parent) => ({ name, parent, children: [], leaves: 1, column: 0, row: 0 });
  const places = [place(root, null)];
  for (const parent of places) {
    const onward = (neighbours.get(parent.name) ?? []).filter((it) => it !== parent.parent?.name);
    onward.sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
    parent.children = onward.map((name) => place(name, parent));
    places.push(...parent.children);
  }
  return places;
}

/**
 * The middle of the longest path.
 * @param {string} any
 * @param {Map<string, string[]>} neighbours
 */
function centre(any, neighbours) {
  const end = span(any, neighbours).at(-1)?.name ?? any;
  const path = [];
  for (let at = span(end, neighbours).at(-1) ?? null; at; at = at.parent) path.push(at.name);
  return path[(path.length - 1) >> 1] ?? any;
}
