"""An encoder's tokenizer loses case and spacing, so its tokens don't give a classified text back."""

from collections.abc import Sequence
from typing import Any

from tunestream.text.examples import Example
from tunestream.text.shapes.items import Item
from tunestream.text.tokenising import Encoder
from tunestream.text.tokenising.pieces import Draft, DraftExample
from tunestream.text.tokenising.vocabulary import Tokenised


class TextKeepingEncoder(Encoder):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._originals: dict[tuple[int, ...], str] = {}

    def draft(self, item: Item, noted: list[str]) -> Draft:
        texts, finish = super().draft(item, noted)

        def keeping(tokenised: Sequence[Tokenised]) -> list[DraftExample]:
            examples = finish(tokenised)
            self._originals[tuple(examples[0].ids)] = "\n\n".join(texts)
            return examples

        return texts, keeping

    def text_of(self, example: Example) -> str:
        return self._originals[tuple(example.tokens.ids.tolist())]
