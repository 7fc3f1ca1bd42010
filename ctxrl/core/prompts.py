"""What counts as a prompt, wherever a person types one."""

import unicodedata

LONGEST_PROMPT = 1000


def tidy_prompt(text: str) -> str:
    """One line with single spaces, or a ValueError that says what is wrong."""
    if len(text) > LONGEST_PROMPT:
        raise ValueError(f"a prompt may have at most {LONGEST_PROMPT} characters")
    line = " ".join(text.split())
    for letter in line:
        if unicodedata.category(letter) in ("Cc", "Cs"):
            raise ValueError(f"a prompt may not hold the control character {letter!r}")
    return line
