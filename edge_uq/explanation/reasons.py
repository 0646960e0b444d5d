"""The reasons in plain words. They are written beside `Reason`, so that a new reason is added in one file."""

from edge_uq.result import PLAIN_WORDS as PLAIN_WORDS
