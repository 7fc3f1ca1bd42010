"""A table that grows in amortised constant time."""

import torch


class Rows:
    def __init__(self) -> None:
        self._columns: dict[str, torch.Tensor] = {}
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._columns[name][: self._count]

    def extend(self, **columns: torch.Tensor) -> None:
        end = self._count
        for name, values in columns.items():
            end = self._count + len(values)
            held = self._columns.get(name, values[:0])
            if end >= len(held):
                held = torch.cat([held, held.new_empty((end, *values.shape[1:]))])
            held[self._count : end] = values
            self._columns[name] = held
        self._count = end

    def sample(self, size: int, generator: torch.Generator) -> dict[str, torch.Tensor]:
        """Uniformly, with replacement."""
        rows = torch.randint(self._count, (size,), generator=generator)
        return {name: values[rows] for name, values in self._columns.items()}
