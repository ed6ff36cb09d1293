"""All that a report says in words: captions, notes, advice and the appendix."""
