"""All that is spelt as Model Garden's classifier spells it: flags, keys, checkpoints and stats."""
