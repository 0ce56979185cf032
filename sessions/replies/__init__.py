"""Reading sampled tokens as a reply, and the grammars that force the form of one."""
