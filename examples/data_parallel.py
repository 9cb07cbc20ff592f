"""Trains a small classifier on four devices, and compares each step's loss with JAX's.

    python examples/data_parallel.py                                  in this process
    python examples/data_parallel.py --server http://localhost:8470   on a service

Each device has a quarter of the batch and a copy of the weights, which stays there in a context and is updated in
place. Without a GPU, the devices are four threads. With GPUs, it needs four of them, or `--target host`.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

import hlod

DEVICES, BATCH, STEPS, RATE = 4, 128, 60, 0.5

jax.config.update("jax_num_cpu_devices", DEVICES)  # JAX traces for these, and computes the losses to compare with
mesh = Mesh(jax.devices("cpu"), ("batch",))
whole, by_batch = PartitionSpec(), PartitionSpec("batch")


@jax.shard_map(mesh=mesh, in_specs=(whole, by_batch, by_batch), out_specs=whole)
def loss(layers, points, labels):
    x = points
    for weights, bias in layers[:-1]:
        x = jnp.tanh(x @ weights + bias)
    logits = x @ layers[-1][0] + layers[-1][1]
    own = -(jax.nn.log_softmax(logits) * jax.nn.one_hot(labels, 4)).sum(1).mean()
    return jax.lax.pmean(own, "batch")


def step(layers, points, labels):
    value, gradients = jax.value_and_grad(loss)(layers, points, labels)
    return jax.tree.map(lambda weights, gradient: weights - RATE * gradient, layers, gradients), value


def batch(random):
    """Draws points in the plane, each labelled with its quadrant."""
    points = random.standard_normal((BATCH, 2), np.float32)
    return points, ((points > 0) @ [1, 2]).astype(np.int32)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--server")
    parser.add_argument("--target", default="auto")
    parser.add_argument("--emulate", action="store_true")
    flags = parser.parse_args()

    random = np.random.default_rng(0)
    sizes = [(2, 32), (32, 32), (32, 4)]
    ours = theirs = [(random.standard_normal(size, np.float32) / 6, np.zeros(size[1], np.float32)) for size in sizes]
    with (
        hlod.Client(flags.server) as client,
        client.context(flags.target, emulate=flags.emulate, devices=DEVICES) as context,
    ):
        our_step = hlod.jit(step, context, donate_argnums=0, precision="highest")
        their_step = jax.jit(step)
        executable = our_step.compile(ours, *batch(random))
        print(f"compiled for {executable.target}, on {executable.devices} devices\nstep      hlod       JAX")
        for number in range(1, STEPS + 1):
            points, labels = batch(random)
            ours, kept_loss = our_step(ours, points, labels)
            our_loss = float(kept_loss)  # all that is fetched
            theirs, their_loss = their_step(theirs, points, labels)
            np.testing.assert_allclose(our_loss, their_loss, rtol=1e-3)
            if number == 1 or number % 10 == 0:
                print(f"{number:4} {our_loss:9.6f} {their_loss:9.6f}")


if __name__ == "__main__":
    main()
