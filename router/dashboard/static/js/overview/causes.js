// Why a group is dropped: its colour and its meaning, the same wherever it is shown.

export const CAUSES = {
  all_zero: { colour: "var(--series-1)", meaning: "Every rollout scored 0" },
  all_solved: { colour: "var(--series-2)", meaning: "Every rollout was solved" },
  all_equal: { colour: "var(--series-3)", meaning: "All rollouts had the same reward" },
  failed: { colour: "var(--bad)", meaning: "Too many rollouts failed" },
  stale: { colour: "var(--series-5)", meaning: "Sampled by weights that are too old" },
  truncated: { colour: "var(--series-4)", meaning: "Every rollout ran out of tokens" },
};
