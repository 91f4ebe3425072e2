"""The second 16 programs of libraries that no other suite uses. compare.py --suite first_contact_2.

They were chosen together with the first 16, and written without running them on Braze.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from first_contact import checksum, fill, import_keras, keras_training, linen_shapes, ml, science, spec, training
from workloads.base import REGISTRY, Inputs

__all__ = ["REGISTRY", "Inputs"]
REGISTRY.clear()
F32, F64 = np.float32, np.float64


@ml(3e-2)
def equinox_vit_train(inputs):
    """Equinox's example vision transformer, with dropout: 6 layers of width 512, on 256 images of CIFAR's size."""
    import equinox as eqx
    import optax

    batch, side, width, hidden, heads, depth = inputs.size((256, 32, 512, 256, 8, 6), (3, 8, 16, 8, 2, 2))
    patches, dropout = (side // 4) ** 2, eqx.nn.Dropout(0.1)

    def layers(key):
        def block():
            return {
                "norms": [eqx.nn.LayerNorm(width), eqx.nn.LayerNorm(width)],
                "attention": eqx.nn.MultiheadAttention(heads, width, key=key),
                "up": eqx.nn.Linear(width, hidden, key=key),
                "down": eqx.nn.Linear(hidden, width, key=key),
            }

        return {
            "patch": eqx.nn.Linear(48, width, key=key),
            "positions": jnp.zeros((patches + 1, width)),
            "token": jnp.zeros((1, width)),
            "blocks": [block() for _ in range(depth)],
            "head": eqx.nn.Sequential([eqx.nn.LayerNorm(width), eqx.nn.Linear(width, 10, key=key)]),
        }

    def classify(model, image, key):
        x = image.reshape(3, side // 4, 4, side // 4, 4).transpose(1, 3, 0, 2, 4).reshape(patches, 48)
        keys = iter(jax.random.split(key, 2 * depth + 1))
        x = jnp.concatenate([model["token"], jax.vmap(model["patch"])(x)]) + model["positions"]
        x = dropout(x, key=next(keys))
        for block in model["blocks"]:
            h = jax.vmap(block["norms"][0])(x)
            x += block["attention"](h, h, h)
            h = dropout(jax.nn.gelu(jax.vmap(block["up"])(jax.vmap(block["norms"][1])(x))), key=next(keys))
            x += dropout(jax.vmap(block["down"])(h), key=next(keys))
        return model["head"](x[0])

    skeleton = eqx.filter_eval_shape(layers, jax.random.key(0))
    shapes, static = eqx.partition(skeleton, lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct))

    def loss(params, images, labels, seed):
        keys = jax.random.split(jax.random.key(seed), batch)
        logits = jax.vmap(classify, (None, 0, 0))(eqx.combine(params, static), images, keys)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    data = inputs.normal(batch, 3, side, side), inputs.integers(10, batch), np.uint32(1)
    params = fill(inputs, shapes, equinox=True)
    return training(inputs, loss, optax.adamw(1e-4), params, data, ["head/layers/1/weight", "patch/weight"])


@ml(1e-1)  # A rounding can move an activation or a gradient to the next of 255 levels.
def aqt_int8_mlp_train(inputs):
    """Quantised training as in AQT's introduction, int8 forward and backward: 4 blocks of width 2048, 8,192 rows."""
    import flax.linen as nn
    import optax
    from aqt.jax.v2 import config
    from aqt.jax.v2.flax.aqt_flax import AqtDotGeneral

    rows, width, depth = inputs.size((8192, 2048, 4), (64, 32, 2))

    class Blocks(nn.Module):
        @nn.compact
        def __call__(self, x):
            def dense(features):
                return nn.Dense(features, dot_general=AqtDotGeneral(config.fully_quantized(fwd_bits=8, bwd_bits=8)))

            for _ in range(depth):
                x += dense(width)(nn.relu(dense(4 * width)(nn.LayerNorm()(x))))
            return x

    model, x = Blocks(), inputs.normal(rows, width)

    def loss(params, x, y, seed):
        return jnp.square(model.apply(params, x, rngs={"params": jax.random.key(seed)}) - y).mean()

    params, data = fill(inputs, linen_shapes(model, x)), (x, inputs.normal(rows, width), np.uint32(1))
    return training(inputs, loss, optax.adam(1e-3), params, data, ["LayerNorm_0/scale", "Dense_1/bias"])


@ml(5e-2)
def kerashub_bert_finetune(inputs):
    """A text classifier on BERT medium (8 layers of width 512), on 64 padded reviews of 256 tokens."""
    keras = import_keras()
    import keras_hub

    batch, length = inputs.size((64, 256), (4, 12))
    vocabulary, depth, heads, width = inputs.size((30_522, 8, 8, 512), (50, 2, 2, 16))

    def classifier():
        backbone = keras_hub.models.BertBackbone(vocabulary, depth, heads, width, 4 * width)
        return keras_hub.models.BertTextClassifier(backbone, num_classes=2, preprocessor=None, compile=False)

    real = np.arange(length) < length - inputs.integers(length // 2, batch, 1)
    text = {"token_ids": inputs.integers(vocabulary, batch, length) * real, "padding_mask": real.astype(np.int32)}
    text["segment_ids"] = np.zeros((batch, length), np.int32)
    data = text, (inputs.uniform(batch) < 0.3).astype(np.int32)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    special = {"kernel": (0, 0.02), "embeddings": (0, 0.02)}
    return keras_training(inputs, classifier, keras.optimizers.Adam(5e-5), loss, data, special)


@ml(3e-2)
def gymnax_breakout_rollout(inputs):
    """128 steps of 4,096 games of MinAtar Breakout under a sampled policy. Rounding can change a move, hence means."""
    import flax.linen as nn
    import gymnax

    games, steps, width = inputs.size((4096, 128, 256), (4, 8, 8))
    env, settings = gymnax.make("Breakout-MinAtar")
    policy = nn.Sequential([nn.Dense(width), nn.relu, nn.Dense(width), nn.relu, nn.Dense(env.num_actions)])

    def play(params, key):
        def step(carry, key):
            (seen, state), (choosing, stepping) = carry, jax.random.split(key)
            action = jax.random.categorical(choosing, policy.apply(params, seen.ravel()))
            seen, state, reward, *_ = env.step(stepping, state, action, settings)
            return (seen, state), (seen, action, reward)

        return jax.lax.scan(step, env.reset(key, settings), jax.random.split(key, steps))[1]

    def run(params, seed):
        seen, actions, rewards = jax.vmap(play, (None, 0))(params, jax.random.split(jax.random.key(seed), games))
        return seen.mean((0, 1)), actions.mean(0), rewards.sum(1).mean()

    return run, (fill(inputs, linen_shapes(policy, spec(400))), np.uint32(1))


@ml(3e-2)
def mctx_gumbel_muzero(inputs):
    """32 simulations from 1,024 roots with 18 actions and a learned model. Rounding can change a tree, hence means."""
    import flax.linen as nn
    import mctx

    batch, width, actions, simulations = inputs.size((1024, 256, 18, 32), (4, 8, 4, 4))
    dynamics = nn.Sequential([nn.Dense(2 * width), nn.relu, nn.Dense(width), nn.LayerNorm()])
    heads = nn.Sequential([nn.Dense(width), nn.relu, nn.Dense(actions + 2)])

    def expand(params, _, action, state):
        state = dynamics.apply(params[0], jnp.concatenate([state, jax.nn.one_hot(action, actions)], -1))
        out = heads.apply(params[1], state)
        return mctx.RecurrentFnOutput(
            reward=out[:, 1], discount=jnp.full(batch, 0.997), prior_logits=out[:, 2:], value=out[:, 0]
        ), state

    def search(params, state, seed):
        out = heads.apply(params[1], state)
        root = mctx.RootFnOutput(prior_logits=out[:, 2:], value=out[:, 0], embedding=state)
        found = mctx.gumbel_muzero_policy(params, jax.random.key(seed), root, expand, simulations)
        return found.action_weights.mean(0), found.action.mean(), jnp.abs(found.search_tree.summary().value).mean()

    shapes = linen_shapes(dynamics, spec(width + actions)), linen_shapes(heads, spec(width))
    return search, (fill(inputs, shapes), inputs.normal(batch, width), np.uint32(1))


@ml(5e-2)
def penzai_gemma_scoring(inputs):
    """The log-probability of each of 4 x 1,024 tokens under Penzai's Gemma 2B, in bfloat16."""
    from penzai import pz
    from penzai.models.transformer.variants import llamalike_common

    batch, length = inputs.size((4, 1024), (2, 8))
    heads, width, size, hidden, depth, vocabulary = inputs.size(
        (8, 2048, 256, 16_384, 18, 256_128), (2, 16, 8, 32, 2, 50)
    )
    config = llamalike_common.LlamalikeTransformerConfig(
        num_kv_heads=1,
        query_head_multiplier=heads,
        embedding_dim=width,
        projection_dim=size,
        mlp_hidden_dim=hidden,
        num_decoder_blocks=depth,
        vocab_size=vocabulary,
        mlp_variant="geglu_approx",
        tie_embedder_and_logits=True,
        parameter_dtype=jnp.bfloat16,
        activation_dtype=jnp.bfloat16,
    )

    make = partial(llamalike_common.build_llamalike_transformer, config)
    skeleton = make()  # Without a key, the model has slots in place of parameters.
    shapes = jax.eval_shape(lambda key: pz.unbind_params(make(key), freeze=True)[1], jax.random.key(0))

    def score(params, tokens):
        logits = pz.bind_variables(skeleton, params)(pz.nx.wrap(tokens[:, :-1], "batch", "seq"))
        chances = pz.nx.nmap(jax.nn.log_softmax)(logits.untag("vocabulary").astype(F32))
        return chances[pz.nx.wrap(tokens[:, 1:], "batch", "seq")].unwrap("batch", "seq")

    leaves, tree = jax.tree.flatten(shapes)
    named = [{"scale" if leaf.ndim == 1 else "matrix": leaf} for leaf in leaves]
    params = tree.unflatten(jax.tree.leaves(fill(inputs, named, special={"matrix": (0, width**-0.5)})))
    return score, (params, inputs.integers(vocabulary, batch, length + 1))


@ml(1e-2)
def pgx_go_playouts(inputs):
    """64 random legal moves in 1,024 games of 19 x 19 Go. Rounding can change a move, hence means."""
    import pgx
    from pgx.experimental import act_randomly

    game, games, moves = inputs.size(("go_19x19", 1024, 64), ("go_9x9", 2, 6))
    env = pgx.make(game)

    def play(seed):
        def move(state, key):
            state = jax.vmap(env.step)(state, act_randomly(key, state.legal_action_mask))
            return state, (state.observation.mean(0), state.legal_action_mask.mean(), checksum(state.rewards))

        start, key = jax.random.split(jax.random.key(seed))
        return jax.lax.scan(move, jax.vmap(env.init)(jax.random.split(start, games)), jax.random.split(key, moves))[1]

    return play, (np.uint32(1),)


@ml(5e-2)
def flowjax_maf_train(inputs):
    """Maximum likelihood of a masked autoregressive flow with 8 layers of splines, on 4,096 rows of 43 columns."""
    import equinox as eqx
    import optax
    from flowjax import bijections, distributions, flows
    from flowjax.train.losses import MaximumLikelihoodLoss
    from paramax import NonTrainable

    rows, columns, width, depth = inputs.size((4096, 43, 256, 8), (16, 3, 8, 2))
    flow = flows.masked_autoregressive_flow(
        jax.random.key(0),
        base_dist=distributions.Normal(jnp.zeros(columns)),
        transformer=bijections.RationalQuadraticSpline(knots=8, interval=4),
        flow_layers=depth,
        nn_width=width,
    )
    shapes, static = eqx.partition(flow, eqx.is_inexact_array, is_leaf=lambda leaf: isinstance(leaf, NonTrainable))

    def loss(params, x):
        return MaximumLikelihoodLoss()(params, static, x)

    params = fill(inputs, shapes, special={"": (0, 0.05)})
    return training(inputs, loss, optax.adam(5e-4), params, (inputs.normal(rows, columns),), ["bias"], second=1e-3)


@science(3e-2)
def tfp_item_response_hmc(inputs):
    """An item-response model of 400 students and 100 questions: 10 HMC transitions of 16 leaps, in 256 chains."""
    from tensorflow_probability.substrates import jax as tfp

    students, questions, chains, draws = inputs.size((400, 100, 256, 10), (6, 4, 4, 2))
    tfd = tfp.distributions

    @tfd.JointDistributionCoroutineAutoBatched
    def model():
        mean = yield tfd.Normal(0.75, 1.0, name="mean")
        ability = yield tfd.Sample(tfd.Normal(0.0, 1.0), students, name="ability")
        difficulty = yield tfd.Sample(tfd.Normal(0.0, 1.0), questions, name="difficulty")
        yield tfd.Bernoulli(logits=mean + ability[:, None] - difficulty, name="correct")

    def sample(start, correct, seed):
        kernel = tfp.mcmc.HamiltonianMonteCarlo(lambda *x: model.log_prob(*x, correct), 0.005, num_leapfrog_steps=16)
        states, density = tfp.mcmc.sample_chain(
            draws,
            start,
            kernel=kernel,
            trace_fn=lambda _, results: results.accepted_results.target_log_prob,
            seed=jax.random.PRNGKey(seed),
        )
        return [x.mean((0, 1)) for x in states], density.mean(1)

    truth = F32(0.75), inputs.normal(students), inputs.normal(questions)
    correct = inputs.rng.logistic(size=(students, questions)) < truth[0] + truth[1][:, None] - truth[2]
    start = [x + inputs.normal(chains, *x.shape, scale=0.02) for x in truth]
    return sample, (start, correct.astype(np.int32), np.uint32(1))


@science(3e-2)
def brainpy_balanced_network(inputs):
    """100 ms of the COBA network of 4,000 neurons, with dense synapses. Past 10 ms, chaos leaves only a mean."""
    import brainpy as bp
    import brainpy.math as bm

    neurons, steps = inputs.size((4000, 1000), (50, 100))
    excitatory = neurons * 4 // 5

    def simulate(voltages, excitation, inhibition):
        cells = bp.dyn.LifRef(
            neurons, V_rest=-60.0, V_th=-50.0, V_reset=-60.0, tau=20.0, tau_ref=5.0, V_initializer=voltages
        )

        def projection(weights, tau, reversal):
            dense = bp.dnn.Linear(*weights.shape, W_initializer=weights, b_initializer=None)
            return bp.dyn.HalfProjAlignPost(dense, bp.dyn.Expon(neurons, tau=tau), bp.dyn.COBA(E=reversal), cells)

        excite, inhibit = projection(excitation, 5.0, 0.0), projection(inhibition, 10.0, -80.0)

        def step(i):
            bp.share.save(i=i, t=i * bm.get_dt(), dt=bm.get_dt())
            excite(cells.spike.value[:excitatory])
            inhibit(cells.spike.value[excitatory:])
            return cells(20.0), cells.V.value

        spikes, voltages = bm.for_loop(step, jnp.arange(steps))
        return spikes[:100].mean(), voltages[:100].mean(1), voltages.mean()

    connected = (inputs.uniform(neurons, neurons) < 0.02).astype(F32)
    return simulate, (-55 + inputs.normal(neurons, scale=2), 0.6 * connected[:excitatory], 6.7 * connected[excitatory:])


@science(1e-6)
def jaxley_parameter_sweep_f64(inputs):
    """10 ms of a Hodgkin-Huxley cell with 15 branches of 4 compartments, for 1,000 pairs of conductances."""
    import jaxley as jx
    from jaxley.channels import HH

    branches, cells, duration = inputs.size((15, 1000, 10.0), (3, 2, 1.5))
    cell = jx.Cell(jx.Branch(jx.Compartment(), ncomp=4), parents=[(i - 1) // 2 for i in range(branches)])
    cell.insert(HH())
    cell.branch(0).loc(0.0).stimulate(jx.step_current(1.0, 2.0, 0.5, 0.025, duration), verbose=False)
    cell.branch([0, branches - 1]).loc(0.0).record("v", verbose=False)

    def simulate(conductances):
        state = cell.data_set("HH_gK", conductances[1], cell.data_set("HH_gNa", conductances[0], None))
        return jx.integrate(cell, param_state=state, delta_t=0.025)

    return jax.vmap(simulate), (np.array([0.12, 0.036]) * (0.7 + 0.6 * inputs.uniform(cells, 2)),)


@science(2e-2)  # With TF32 products, the spline's coefficients cancel to an error of 3e-3.
def interpax_tricubic(inputs):
    """Cubic interpolation of a field of 128 x 128 x 128 at 2 million scattered points."""
    import interpax

    side, points = inputs.size((128, 2_000_000), (6, 20))

    def interpolate(where, knots, field):
        return interpax.interp3d(*where, knots, knots, knots, field, method="cubic")

    knots = np.linspace(0, 1, side, dtype=F32)
    return interpolate, (tuple(inputs.uniform(3, points)), knots, inputs.normal(side, side, side))


@science(1e-6)
def netket_ising_vmc_f64(inputs):
    """Variational Monte Carlo of a 10 x 10 Ising model with an RBM: 4 sweeps of 1,024 chains, energy and gradient."""
    import netket as nk

    side, chains, sweeps = inputs.size((10, 1024, 4), (3, 4, 2))
    lattice = nk.graph.Square(side)
    spins = nk.hilbert.Spin(1 / 2, lattice.n_nodes)
    hamiltonian = nk.operator.IsingJax(spins, lattice, h=3.0)
    model, sampler = nk.models.RBM(alpha=4), nk.sampler.MetropolisLocal(spins, n_chains=chains)

    def step(params, seed):
        state = sampler.reset(model, params, sampler.init_state(model, params, jax.random.key(seed)))
        samples, _ = sampler.sample(model, params, state=state, chain_length=sweeps)
        samples = samples.reshape(-1, spins.size)
        neighbours, elements = hamiltonian.get_conn_padded(samples)
        amplitudes, pullback = jax.vjp(lambda params: model.apply(params, samples), params)
        energies = (elements * jnp.exp(model.apply(params, neighbours) - amplitudes[:, None])).sum(-1)
        energy = nk.stats.statistics(energies.reshape(chains, sweeps))
        return energy.mean, energy.variance, pullback(2 * (energies - energy.mean) / len(samples))

    return step, (fill(inputs, linen_shapes(model, spec(1, spins.size)), special={"": (0, 0.02)}), np.uint32(1))


@science(1e-7)
def gpjax_regression_grad_f64(inputs):
    """Exact Gaussian-process regression on 5,000 points in 8 dimensions: the marginal likelihood and its gradient."""
    import equinox as eqx
    import gpjax as gpx
    import paramax

    points, width = inputs.size((5000, 8), (20, 2))
    prior = gpx.gps.Prior(
        mean_function=gpx.mean_functions.Constant(), kernel=gpx.kernels.RBF(lengthscale=jnp.ones(width))
    )
    params, static = eqx.partition(prior * gpx.likelihoods.Gaussian(), eqx.is_array)

    def loss(params, x, y):
        return -gpx.objectives.conjugate_mll(paramax.unwrap(eqx.combine(params, static)), gpx.Dataset(X=x, y=y))

    x = inputs.normal(points, width, dtype=F64)
    y = np.sin(x).sum(1, keepdims=True) + inputs.normal(points, 1, scale=0.3)
    return jax.value_and_grad(loss), (jax.tree.map(np.asarray, params), x, y)


@science(1e-2)
def jaxcosmo_angular_spectra(inputs):
    """Weak-lensing and clustering spectra in 4 bins of redshift at 50 multipoles, with halofit, for 32 cosmologies."""
    import jax_cosmo as jc

    cosmologies, bins, multipoles = inputs.size((32, 4, 50), (2, 1, 4))

    def spectra(p):
        sources = [jc.redshift.smail_nz(1.0, 2.0, 0.4 + 0.2 * i) for i in range(bins)]
        probes = [jc.probes.WeakLensing(sources), jc.probes.NumberCounts(sources, jc.bias.constant_linear_bias(1.0))]
        ell = jnp.logspace(1, 3, multipoles)
        return ell * jc.angular_cl.angular_cl(jc.Planck15(Omega_c=p[0], sigma8=p[1]), ell, probes)

    return jax.vmap(spectra), (np.array([0.26, 0.82], F32) + inputs.normal(cosmologies, 2, scale=0.02),)


@science(1e-6)
def jaxsim_falling_boxes_f64(inputs):
    """JaxSim's example of parallel simulation: 100 steps of 1,024 tumbling boxes that land on the ground."""
    import jaxsim.api as js
    from rod.builder.primitives import BoxBuilder

    boxes, steps = inputs.size((1024, 100), (2, 10))
    box = BoxBuilder(x=0.3, y=0.2, z=0.1, mass=1.0, name="box").build_model().add_link()
    model = js.model.JaxSimModel.build_from_model_description(box.add_inertial().add_visual().add_collision().build())

    def simulate(position, spin):
        data = js.data.JaxSimModelData.build(model, base_position=position, base_angular_velocity=spin)
        data = jax.lax.fori_loop(0, steps, lambda _, data: js.model.step(model, data), data)
        return data.base_position, data.base_quaternion, data.generalized_velocity

    positions = np.array([0, 0, 0.05]) + 0.02 * inputs.uniform(boxes, 3)
    return jax.vmap(simulate), (positions, inputs.normal(boxes, 3, dtype=F64))
