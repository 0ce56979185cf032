// Why a turn began a branch: how its request differed from its closest sibling's.

export const REASONS = {
  repeated: "The same request was made again, for a new draw.",
  reply_changed: "The agent sent the earlier reply back with changes. The original keeps its loss.",
  reply_dropped: "The agent went on without the earlier reply, which is still trained.",
  reasoning_stripped: "The template no longer shows the earlier reply's reasoning.",
  tools_changed: "The request has other tools.",
  template_kwargs_changed: "The request has other template arguments.",
  messages_changed: "The messages differ after a common parent.",
  new_conversation: "It shares no turn with the others: a sub-agent, or a history replaced by a summary.",
};
