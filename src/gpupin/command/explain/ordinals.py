"""Translate "GPU 0" in torch's messages, a CUDA ordinal, into the card that nvidia-smi shows.

The translation comes from the job's CUDA_VISIBLE_DEVICES if the user gives it, and otherwise from the summary that
gpupin prints when a job starts: `gpupin: run ID`, then lines such as `rank 1: cuda:0 = GPU 5 (Tesla T4)`.
"""

import re

_SUMMARY = re.compile(
    # A comma or a line end must follow the id, or the id may have been cut off. JSON logs escape their line ends.
    rb"gpupin: run (\w[\w.-]{0,127})(?:,| *[\r\n\\])"
    rb"|(?:rank (\d{1,6}): |gpupin: |  )cuda:(\d{1,3}) = (GPU [\d:]{1,9}(?: \([^)\n]{1,80}\))?)"
)
_MAX_RANKS = 4096
_MAX_LINE = 400  # no line of a summary has more bytes


class Ordinals:
    def __init__(self, mask: str | None = None) -> None:
        self._mask = mask
        self._run = b""
        self._unfinished_line = b""
        self._cards: dict[int, dict[int | None, str]] = {}  # by ordinal, then by rank

    def learn(self, ordinal: int, rank: int | None, card: str) -> None:
        if len(cards := self._cards.setdefault(ordinal, {})) < _MAX_RANKS:
            cards[rank] = card

    def read(self, text: bytes) -> None:
        """Learn from the summaries in the next piece of a log, which may end in the middle of a line.

        A new run id discards what earlier runs said. The same id adds to it, because each task of a run prints a
        summary of its own.
        """
        text = self._unfinished_line + text
        self._unfinished_line = text[-_MAX_LINE:].rpartition(b"\n")[2]
        if b" = GPU " not in text and b"gpupin: run " not in text:
            return  # most of a log has no summary, and the regular expression is slow
        for match in _SUMMARY.finditer(text):
            run, rank, ordinal, card = match.groups()
            if not run:
                self.learn(int(ordinal), int(rank) if rank else None, card.decode(errors="replace"))
            elif run != self._run:
                self._run, self._cards = run, {}

    def translate(self, ordinal: int, rank: int | None) -> str:
        start = f'"GPU {ordinal}" here is cuda:{ordinal}'
        if self._mask is not None:
            entries = self._mask.split(",")
            if ordinal >= len(entries):
                return f"{start}, which the mask {self._mask} does not have"
            entry = entries[ordinal].strip()
            card = f"GPU {entry}" if entry.isdecimal() else entry
            return f"{start} = {card}, by the mask"
        cards = self._cards.get(ordinal, {})
        if rank in cards or len(set(cards.values())) == 1:
            return f"{start} = {cards.get(rank) or next(iter(cards.values()))}"
        return f"{start}, an index among the visible GPUs and not nvidia-smi's number (--mask translates it)"
