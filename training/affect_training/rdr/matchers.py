"""SMN (Wu et al. 2017) and MSN (Yuan et al. 2019), over a hub model's frozen word embeddings.

Both take `matcher_rows` and give a logit for each. In the shapes, B is contexts, K replies to each, T turns, L tokens.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from affect_server.rdr.inputs import MATCHER_TOKENS, PADDING

SIZE = 128
HOPS = 3
SELECTOR_SIZE = 4
SELECT_ABOVE = 0.3


def unit_embeddings(embeddings: Tensor) -> nn.Embedding:
    """Frozen, and centred so that unrelated words have a cosine near 0. Row 0 is for padding."""
    unit = functional.normalize(embeddings - embeddings.mean(0), dim=1)
    return nn.Embedding.from_pretrained(functional.pad(unit, (0, 0, 1, 0)))


class Matcher(nn.Module):
    def __init__(self, embeddings: Tensor, feature_size: int, state_size: int) -> None:
        super().__init__()
        self.embeddings = unit_embeddings(embeddings)
        self.project = nn.Sequential(nn.Linear(embeddings.shape[1], SIZE), nn.LayerNorm(SIZE))
        self.accumulate = nn.GRU(feature_size, state_size, batch_first=True)
        self.score = nn.Linear(state_size, 1)

    def forward(self, tokens: Tensor) -> Tensor:
        """The rows of one call share a context, which is read once."""
        contexts, owners = torch.unique(tokens[:, :-1].long(), dim=0, return_inverse=True)
        return self._scores([each[owners] for each in self.read_turns(contexts)], tokens[:, -1:]).view(-1, 1)

    def scores(self, turns: Tensor, replies: Tensor) -> Tensor:
        """[B, T, L] and [B, K, L] give [B, K]."""
        return self._scores(self.read_turns(turns), replies)

    def _scores(self, turns: list[Tensor], replies: Tensor) -> Tensor:
        features = self.match(turns, replies)  # [B * K * T, features]
        states, _ = self.accumulate(features.view(-1, turns[0].shape[1], features.shape[1]).float())
        return self.score(states[:, -1]).view(-1, replies.shape[1])

    def read_turns(self, turns: Tensor) -> list[Tensor]:
        """All that does not depend on the reply, each [B, T, L, ...]."""
        raise NotImplementedError

    def match(self, turns: list[Tensor], replies: Tensor) -> Tensor:
        raise NotImplementedError

    def embed(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The unit vectors, and a mask [..., L, 1] that is 0 at padding."""
        return self.embeddings(tokens - PADDING), (tokens != PADDING).unsqueeze(-1).float()


class Smn(Matcher):
    """Matches the reply with each turn by words and by GRU states, and accumulates the turns with another GRU."""

    def __init__(self, embeddings: Tensor) -> None:
        super().__init__(embeddings, 50, 50)
        self.read = nn.GRU(SIZE, SIZE, batch_first=True)
        self.bilinear = nn.Linear(SIZE, SIZE, bias=False)
        side = (MATCHER_TOKENS - 2) // 3
        self.distil = nn.Sequential(
            nn.Conv2d(2, 8, 3), nn.MaxPool2d(3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * side**2, 50), nn.Tanh()
        )

    def read_turns(self, turns: Tensor) -> list[Tensor]:
        words, states = self._read(turns)
        return [words, self.bilinear(states)]

    def match(self, turns: list[Tensor], replies: Tensor) -> Tensor:
        words, states = self._read(replies)
        return self.distil(_stacked([4 * _pairs(turns[0], words), _pairs(turns[1], states) / SIZE]))

    def _read(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        words, mask = self.embed(tokens)
        return words, self.read(self.project(words).flatten(0, 1).float())[0].view(*words.shape[:3], SIZE) * mask


class Attentive(nn.Module):
    """One head of attention without projections, and then a feed-forward layer."""

    def __init__(self) -> None:
        super().__init__()
        self.norm, self.out_norm = nn.LayerNorm(SIZE), nn.LayerNorm(SIZE)
        self.feed_forward = nn.Sequential(nn.Linear(SIZE, SIZE), nn.ReLU(), nn.Linear(SIZE, SIZE))

    def forward(self, queries: Tensor, keys: Tensor, key_mask: Tensor) -> Tensor:
        scores = queries @ keys.transpose(-1, -2) * SIZE**-0.5 + (key_mask.transpose(-1, -2) - 1) * 1e4
        x = self.norm(queries + scores.softmax(-1) @ keys)
        return self.out_norm(x + self.feed_forward(x))


class Msn(Matcher):
    """Weighs each turn by how it bears on the last few, then matches by words, self-attention and cross-attention."""

    def __init__(self, embeddings: Tensor) -> None:
        super().__init__(embeddings, SIZE, SIZE)
        self.for_selection, self.within, self.across = Attentive(), Attentive(), Attentive()
        self.align, self.align_out = nn.Linear(SIZE, SELECTOR_SIZE * SIZE), nn.Linear(SELECTOR_SIZE, 1)
        self.word_score = nn.Linear(2 * MATCHER_TOKENS, 1)
        self.hop_weights = nn.Parameter(torch.full([HOPS], 1.0))
        self.bilinear = nn.ModuleList(nn.Linear(SIZE, SIZE, bias=False) for _ in range(3))
        side = (((MATCHER_TOKENS - 2) // 2 - 2) // 2 - 2) // 2
        layers = [(nn.Conv2d(a, b, 3), nn.MaxPool2d(2), nn.ReLU()) for a, b in ((6, 16), (16, 32), (32, 64))]
        self.distil = nn.Sequential(*sum(layers, ()), nn.Flatten(), nn.Linear(64 * side**2, SIZE), nn.Tanh())

    def select(self, turns: Tensor, mask: Tensor) -> Tensor:
        """A weight for each turn, 0 where it is off the subject. [B, T]"""
        states = self.for_selection(turns, turns, mask) * mask
        aligned = self.align(states).unflatten(3, (SELECTOR_SIZE, SIZE)) / SIZE
        hops = []
        for hop in range(1, HOPS + 1):
            key = states[:, -hop:].mean(1)  # [B, L, size]
            table = self.align_out(torch.einsum("btlhs,bms->btlmh", aligned, key).tanh()).squeeze(4)
            by_words = self.word_score(torch.cat([table.amax(2), table.amax(3)], 2)).squeeze(2).softmax(1)
            by_turn = (_unit(states.sum(2)) * _unit(key.sum(1))[:, None]).sum(2)
            hops.append((by_words + by_turn) / 2)
        weights = torch.stack(hops, 2) @ self.hop_weights
        return weights * (weights.sigmoid() >= SELECT_ABOVE)

    def read_turns(self, turns: Tensor) -> list[Tensor]:
        words, mask = self.embed(turns)
        u = self.project(words) * mask
        u = u * self.select(u, mask)[..., None, None]
        within = self.within(u, u, mask) * mask
        return [words, mask, u, self.bilinear[0](u), self.bilinear[1](within), _unit(within)]

    def match(self, turns: list[Tensor], replies: Tensor) -> Tensor:
        turn_words, turn_mask, u, mapped, within_mapped, within_unit = turns
        reply_words, reply_mask = self.embed(replies)
        r = self.project(reply_words) * reply_mask
        within = self.within(r, r, reply_mask) * reply_mask
        images = [_pairs(mapped, r) / SIZE, 4 * _pairs(turn_words, reply_words)]
        images += [_pairs(within_mapped, within) / SIZE, _pairs(within_unit, _unit(within))]
        u, r, turn_mask, reply_mask = u[:, None], r[:, :, None], turn_mask[:, None], reply_mask[:, :, None]
        left, right = self.across(u, r, reply_mask) * turn_mask, self.across(r, u, turn_mask) * reply_mask
        images += [self.bilinear[2](left) @ right.transpose(3, 4) / SIZE, _unit(left) @ _unit(right).transpose(3, 4)]
        return self.distil(_stacked(images))


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _pairs(turns: Tensor, replies: Tensor) -> Tensor:
    """The product of each turn's tokens with each reply's. [B, K, T, L, L]"""
    return torch.einsum("btls,bkms->bktlm", turns, replies)


def _stacked(images: list[Tensor]) -> Tensor:
    """[B * K * T, channels, L, L], with the channels last in memory, where the CPU's convolutions are fastest."""
    return torch.stack(images, 5).flatten(0, 2).permute(0, 3, 1, 2)


MATCHERS: dict[str, type[Smn] | type[Msn]] = {"smn": Smn, "msn": Msn}
