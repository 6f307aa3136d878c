"""Whether this process trains a model that communicates in every forward pass."""

import gc
import sys


def has_a_sharded_model() -> bool:
    """Whether any module is under FSDP. It looks through all objects, so it is for rare occasions only."""
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:
        return False

    def is_there() -> bool:
        # Frozen objects are not listed, but FSDP2 makes a class for each kind of module that it shards.
        kinds = {*map(type, gc.get_objects()), *fsdp.FSDPModule.__subclasses__() * bool(gc.get_freeze_count())}
        return any(issubclass(kind, (fsdp.FSDPModule, fsdp.FullyShardedDataParallel)) for kind in kinds)

    if not is_there():
        return False
    # It may be the garbage of an earlier run.
    gc.collect()
    return is_there()
