// The three ways to colour a token. Each has a custom property, which the style sheet chooses between.

import { number } from "../format.js";

const CONTEXT = ["transparent", "context"];
const LOGPROB_BOUNDS = [-0.1, -0.5, -1.5, -3, -6];
const MOST_VERSIONS_NAMED = 12;

const tint = (colour, share) => `color-mix(in srgb, var(${colour}) ${share}%, transparent)`;
const LOSS = { trained: tint("--series-0", 28), shared: tint("--series-5", 28) };
const heat = (level) => (level ? tint("--heat", 14 * level) : tint("--series-2", 14));

export function colours({ versions, logprobs }) {
  const seen = [...new Set(versions)].filter((version) => version >= 0).sort((a, b) => a - b);
  const ofVersion = (version) => tint(`--series-${seen.indexOf(version) % 6}`, 32);
  const levels = [`above ${LOGPROB_BOUNDS[0]}`, ...LOGPROB_BOUNDS.map((bound) => `≤ ${bound}`)];
  return {
    legends: {
      loss: [
        [LOSS.trained, "loss 1"],
        [LOSS.shared, "loss 0: trained in an earlier sample"],
        ["transparent", "loss 0: context"],
      ],
      logprob: [...levels.map((label, level) => [heat(level), label]), CONTEXT],
      version: [
        ...seen.slice(0, MOST_VERSIONS_NAMED).map((version) => [ofVersion(version), `version ${number(version)}`]),
        CONTEXT,
      ],
    },
    /** A cluster of sampled tokens takes the logprob of its least likely one. */
    of({ first, count }, trained) {
      const logprob = Math.min(...logprobs.slice(first, first + count));
      return {
        "--loss": trained ? LOSS.trained : LOSS.shared,
        "--logprob": heat(LOGPROB_BOUNDS.filter((bound) => logprob <= bound).length),
        "--version": ofVersion(versions[first]),
      };
    },
  };
}
