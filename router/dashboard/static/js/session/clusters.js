// Tokens as readable text. Tokens that share a character are shown as one cluster.

const LONGEST_CLUSTER = 12;
const BLOCK = { least: 400, most: 1200 };
const lenient = new TextDecoder("utf-8", { ignoreBOM: true });

// A piece holds a token's bytes, one to a character.
const decode = (piece) => lenient.decode(Uint8Array.from(piece, (character) => character.charCodeAt(0)));
const continues = (piece) => /^[\x80-\xbf]/.test(piece);

/** One token in quotes, or its bytes if they are not whole characters. */
export function spell(piece) {
  const text = decode(piece);
  if (!text.includes("\ufffd") || piece.includes("\xef\xbf\xbd")) return JSON.stringify(text);
  return `‹${[...piece].map((byte) => byte.charCodeAt(0).toString(16).toUpperCase().padStart(2, "0")).join(" ")}›`;
}

export function clusters(pieceAt, start, end) {
  const found = [];
  for (let first = start, next; first < end; first = next) {
    let bytes = pieceAt(first);
    for (next = first + 1; next < end && next - first < LONGEST_CLUSTER && continues(pieceAt(next)); next++)
      bytes += pieceAt(next);
    found.push({ first, count: next - first, text: /[\x80-\xff]/.test(bytes) ? decode(bytes) : bytes });
  }
  return found;
}

/** Stretches that can be laid out one at a time. They end after a line where one is near, and never in a character. */
export function blocks(pieceAt, start, end) {
  const found = [];
  let block = { start, characters: 0, lines: 0 };
  for (let index = start; index < end; index++) {
    const [piece, size] = [pieceAt(index), index + 1 - block.start];
    block.characters += piece.length;
    block.lines += piece.includes("\n");
    const ends = () =>
      (size >= BLOCK.least && piece.endsWith("\n")) || (size >= BLOCK.most && !continues(pieceAt(index + 1)));
    if (index + 1 === end || size >= 2 * BLOCK.most || ends()) {
      found.push({ ...block, end: index + 1 });
      block = { start: index + 1, characters: 0, lines: 0 };
    }
  }
  return found;
}
