"""Programs for the collectives. Those for two replicas are skipped where there is one GPU.

None is essential: NCCL also fails for reasons that leave the card sound, such as a container with little shared memory
or a second GPU that is full, and a job that meets the same gets an error and no wrong answer.
"""

import numpy as np

from hlod_worker.self_check.program import Program

PROGRAMS = [
    Program(
        "collectives: on one replica",
        """
        x = f32[6,50] parameter(0)
        out_sum = f32[6,50] all-reduce(x), replica_groups={}, to_apply=add_f32
        out_all = f32[6,50] all-gather(x), replica_groups={}, dimensions={0}
        out_id = u32[] replica-id()""",
        lambda x: (x, x, 0),
        essential=False,
    ),
    Program(
        "collectives: all-reduce, reduce-scatter and all-gather, on two replicas",
        """
        x = f32[6,50] parameter(0)
        out_sum = f32[6,50] all-reduce(x), replica_groups={}, to_apply=add_f32
        out_share = f32[3,50] reduce-scatter(x), replica_groups={}, dimensions={0}, to_apply=maximum_f32
        out_all = f32[12,50] all-gather(x), replica_groups={}, dimensions={0}
        out_id = u32[] replica-id()""",
        lambda me, x: (x.sum(0), np.split(x.max(0), 2)[me], np.concatenate(x), me),
        replicas=2,
        essential=False,
    ),
    Program(
        "collectives: all-to-all and permute, on two replicas",
        """
        x = s32[6,50] parameter(0)
        y = s32[6,50] parameter(1)
        out_halves = s32[6,50] all-to-all(x), replica_groups={}, dimensions={0}
        out_pair = (s32[6,50], s32[6,50]) all-to-all(x, y), replica_groups={}
        out_other = s32[6,50] collective-permute(x), source_target_pairs={{0,1},{1,0}}""",
        lambda me, x, y: (np.concatenate(np.split(x, 2, 1)[me]), *(x, y)[me], x[1 - me]),
        replicas=2,
        essential=False,
    ),
]
