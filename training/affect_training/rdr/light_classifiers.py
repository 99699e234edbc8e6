"""The paper's two lighter discriminators, over a hub model's frozen word embeddings.

Both take token ids [texts, width], filled up with `PADDING`, and give a logit for each polarity.
"""

import torch
from torch import Tensor, nn

from affect_server.rdr.inputs import PADDING
from affect_server.rdr.polarity import Polarity
from affect_training.rdr.matchers import unit_embeddings

SIZE = 128
DROPOUT = 0.3


class LightClassifier(nn.Module):
    def __init__(self, embeddings: Tensor, feature_size: int) -> None:
        super().__init__()
        self.embeddings = unit_embeddings(embeddings)
        self.project = nn.Sequential(nn.Linear(embeddings.shape[1], SIZE), nn.LayerNorm(SIZE), nn.Dropout(DROPOUT))
        self.head = nn.Sequential(nn.Dropout(DROPOUT), nn.Linear(feature_size, len(Polarity)))

    def forward(self, tokens: Tensor) -> Tensor:
        mask = (tokens != PADDING).unsqueeze(2).float()
        features = self.read(self.project(self.embeddings(tokens - PADDING)) * mask, mask)
        return self.head((features + (mask - 1) * 1e4).amax(1))

    def read(self, words: Tensor, mask: Tensor) -> Tensor:
        """Features for each token, which padding must not change."""
        raise NotImplementedError


class Cnn(LightClassifier):
    def __init__(self, embeddings: Tensor) -> None:
        super().__init__(embeddings, 3 * SIZE)
        self.convolutions = nn.ModuleList(nn.Conv1d(SIZE, SIZE, width, padding=width // 2) for width in (1, 3, 5))

    def read(self, words: Tensor, mask: Tensor) -> Tensor:
        return torch.cat([each(words.transpose(1, 2)) for each in self.convolutions], 1).relu().transpose(1, 2)


class BiLstm(LightClassifier):
    def __init__(self, embeddings: Tensor) -> None:
        super().__init__(embeddings, 2 * SIZE)
        self.ahead, self.back = (nn.LSTM(SIZE, SIZE, batch_first=True) for _ in range(2))

    def read(self, words: Tensor, mask: Tensor) -> Tensor:
        # Each text is reversed within its own length, so that the backward pass does not start in the padding.
        reverse = (mask.sum(1, keepdim=True) - mask.cumsum(1)).long().expand_as(words)
        return torch.cat([self.ahead(words)[0], self.back(words.gather(1, reverse))[0].gather(1, reverse)], 2)


LIGHT_CLASSIFIERS: dict[str, type[Cnn] | type[BiLstm]] = {"cnn": Cnn, "bilstm": BiLstm}
