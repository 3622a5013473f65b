"""A hash of all of a model's tensors, which is the same in every format that the model can be stored in."""

from collections.abc import Iterable

import xxhash
from torch import Tensor

from megatron_easyppo.cluster.parallel_map import ParallelMap, on_threads
from megatron_easyppo.weights.folder import ModelFolder
from megatron_easyppo.weights.table import Row

_NUMBERS_AT_ONCE = 2**24


def weights_fingerprint(model: ModelFolder, parallel_map: ParallelMap = on_threads) -> str:
    """Hash all of a model's weights. Checkpoints store the result, so it must never change for a given model."""
    if model.base:
        return _fingerprint_over_base(model, parallel_map)
    weights, trained_in = model.weights, (model.manifest or {}).get("dtype")

    def hash_row(row: Row) -> str:
        tensor = weights.read(row.key)
        if trained_in:  # a checkpoint holds fp32 weights, and stands for the model that it is exported as
            tensor = tensor.to(row.dtype_in(trained_in))
        return _hash_tensor(tensor[: sum(shape[0] for shape in row.parts.values())])  # without the vocabulary's padding

    def hash_untrained(_: None) -> str:
        return _hash_by_name((name, _hash_tensor(tensor)) for name, tensor in weights.untrained())

    trained = zip((row.key for row in model.rows), parallel_map(hash_row, model.rows), strict=True)
    (untrained,) = parallel_map(hash_untrained, [None])  # so that only one process reads them
    return _hash_by_name([*trained, ("untrained", untrained)])


def _fingerprint_over_base(model: ModelFolder, parallel_map: ParallelMap) -> str:
    """Hash the stored tensors and the base's fingerprint. A merged adapter's last bits differ between processors."""
    assert model.base
    trainable = model.base.trainable
    keys = [row.key for row in filter(trainable.stores, model.rows)]
    keys += [key for adapter in trainable.adapters(model.rows) for key in adapter.keys]
    hashes = parallel_map(lambda key: _hash_tensor(model.saved_weights.read(key)), keys)
    return _hash_by_name([*zip(keys, hashes, strict=True), ("base", model.base.weights)])


def _hash_tensor(tensor: Tensor) -> str:
    """Hash a tensor's values in fp32, which holds those of every narrower dtype exactly."""
    digest = xxhash.xxh3_128()
    for numbers in tensor.detach().contiguous().view(-1).split(_NUMBERS_AT_ONCE):
        digest.update(numbers.float().numpy().data)
    return digest.hexdigest()


def _hash_by_name(hashes: Iterable[tuple[str, str]]) -> str:
    return xxhash.xxh3_128_hexdigest("".join(f"{name} {digest}\n" for name, digest in sorted(hashes)).encode())
