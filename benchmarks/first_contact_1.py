"""The first 16 programs of libraries that no other suite uses. compare.py --suite first_contact_1.

They were chosen by how widely their libraries are used, and written without running them on Braze.
"""

import os

import jax
import jax.numpy as jnp
import numpy as np
from first_contact import (
    fill,
    import_keras,
    import_without,
    keras_training,
    linen_shapes,
    ml,
    name_of,
    next_token_loss,
    science,
    training,
)
from workloads.base import REGISTRY, Inputs

__all__ = ["REGISTRY", "Inputs"]
REGISTRY.clear()
F32, F64 = np.float32, np.float64


@ml(5e-2)
def keras_xception_train(inputs):
    """The small Xception of "Image classification from scratch", on 64 images of 180 x 180."""
    keras = import_keras()
    layers = keras.layers
    batch, side, widths = inputs.size((64, 180, (128, 256, 512, 728, 1024)), (4, 20, (4, 8, 12)))

    def separable(x, width):
        return layers.BatchNormalization()(layers.SeparableConv2D(width, 3, padding="same")(x))

    def xception():
        images, relu = keras.Input((side, side, 3)), keras.activations.relu
        x = layers.Conv2D(widths[0], 3, strides=2, padding="same")(layers.Rescaling(1 / 255)(images))
        x = relu(layers.BatchNormalization()(x))
        for width in widths[1:-1]:
            h = separable(relu(separable(relu(x), width)), width)
            h = layers.MaxPooling2D(3, strides=2, padding="same")(h)
            x = layers.add([h, layers.Conv2D(width, 1, strides=2, padding="same")(x)])
        x = layers.GlobalAveragePooling2D()(relu(separable(x, widths[-1])))
        return keras.Model(images, layers.Dense(1)(layers.Dropout(0.25)(x)))

    data = 255 * inputs.uniform(batch, side, side, 3), (inputs.uniform(batch, 1) < 0.3).astype(F32)
    loss = keras.losses.BinaryCrossentropy(from_logits=True)
    return keras_training(inputs, xception, keras.optimizers.Adam(3e-4), loss, data, {})


@ml(3e-2)
def haiku_transformer_train(inputs):
    """Haiku's example language model, with dropout: 6 layers of width 512, on 32 x 512 characters."""
    import haiku as hk
    import optax

    batch, length, width, heads, depth = inputs.size((32, 512, 512, 8, 6), (2, 12, 16, 2, 2))

    def normalised(x):
        return hk.LayerNorm(-1, create_scale=True, create_offset=True)(x)

    @hk.transform
    def model(tokens):
        start = hk.initializers.VarianceScaling(2 / depth)
        x = hk.Embed(128, width)(tokens) + hk.get_parameter("positions", (length, width), init=start)
        mask = (tokens > 0)[:, None, None] * np.tril(np.ones((1, 1, length, length)))
        for _ in range(depth):
            h = normalised(x)
            h = hk.MultiHeadAttention(heads, width // heads, w_init=start, model_size=width)(h, h, h, mask=mask)
            x += hk.dropout(hk.next_rng_key(), 0.1, h)
            h = hk.Sequential([hk.Linear(4 * width), jax.nn.gelu, hk.Linear(width)])(normalised(x))
            x += hk.dropout(hk.next_rng_key(), 0.1, h)
        return hk.Linear(128, name="head")(normalised(x))

    def loss(params, tokens, seed):
        return next_token_loss(model.apply(params, jax.random.key(seed), tokens[:, :-1]), tokens[:, 1:])

    tokens = 1 + inputs.integers(127, batch, length + 1)
    params = fill(inputs, linen_shapes(model, tokens[:, :-1]))
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(3e-4, b2=0.99))
    return training(inputs, loss, tx, params, (tokens, np.uint32(1)), ["head/w", "embeddings"])


@ml(1e-1)  # A rounding in bfloat16 can move an activation to the next of 255 levels.
def qwix_int8_encoder(inputs):
    """Post-training quantisation to int8 weights and activations: 8 layers of width 2048, on 16 x 512 tokens."""
    import flax.linen as nn
    import qwix

    batch, length, width, heads, depth = inputs.size((16, 512, 2048, 16, 8), (2, 8, 32, 2, 2))

    class Encoder(nn.Module):
        @nn.compact
        def __call__(self, x):
            for _ in range(depth):
                x += nn.MultiHeadAttention(heads, dtype=x.dtype)(nn.LayerNorm(dtype=x.dtype)(x))
                h = nn.gelu(nn.Dense(4 * width, dtype=x.dtype)(nn.LayerNorm(dtype=x.dtype)(x)))
                x += nn.Dense(width, dtype=x.dtype)(h)
            return nn.LayerNorm()(x)

    rule = qwix.QuantizationRule(module_path=".*", weight_qtype="int8", act_qtype="int8")
    model = qwix.quantize_model(Encoder(), qwix.PtqProvider([rule]))

    def draw(path, leaf):
        if leaf.dtype == np.int8:
            return inputs.normal(*leaf.shape, dtype=np.int8, scale=20)
        if "kernel" in name_of(path):  # the scales of a quantised matrix
            return ((0.5 + 0.5 * inputs.uniform(*leaf.shape)) / (20 * width**0.5)).astype(leaf.dtype)
        return fill(inputs, {name_of(path): leaf})[name_of(path)]

    x = inputs.normal(batch, length, width, dtype=jnp.bfloat16)
    return model.apply, (jax.tree_util.tree_map_with_path(draw, linen_shapes(model, x)), x)


@ml(5e-2)
def distrax_spline_flow_train(inputs):
    """Distrax's example flow: 8 couplings of rational-quadratic splines, on 1,024 images of 28 x 28."""
    import distrax
    import haiku as hk
    import optax

    batch, side, hidden, depth, bins = inputs.size((1024, 28, 500, 8, 4), (8, 4, 16, 2, 4))
    event, numbers = (side, side, 1), 3 * bins + 1

    def spline(params):
        return distrax.RationalQuadraticSpline(params, range_min=0.0, range_max=1.0)

    @hk.without_apply_rng
    @hk.transform
    def model(images):
        mask, couplings = np.arange(side**2).reshape(event) % 2 == 1, []
        for _ in range(depth):
            stages = [hk.Flatten(-3), hk.nets.MLP([hidden] * 2, activate_final=True)]
            stages += [hk.Linear(side**2 * numbers, name="knots"), hk.Reshape((*event, numbers), preserve_dims=-1)]
            couplings.append(distrax.MaskedCoupling(mask, hk.Sequential(stages), spline))
            mask = ~mask
        base = distrax.Independent(distrax.Uniform(jnp.zeros(event), jnp.ones(event)), 3)
        return distrax.Transformed(base, distrax.Inverse(distrax.Chain(couplings))).log_prob(images)

    images = 0.001 + 0.998 * inputs.uniform(batch, *event)
    params = fill(inputs, linen_shapes(model, images), special={"knots": (0, 0.02)})

    def loss(params, images):
        return -model.apply(params, images).mean()

    return training(inputs, loss, optax.adam(1e-4), params, (images,), ["knots/b"], second=1e-2)


@ml(3e-2)
def brax_ant_unroll(inputs):
    """PPO's collection of experience: 10 steps of 4,096 ants in the positional pipeline. Contacts call for means."""
    from brax import envs
    from brax.training import acting
    from brax.training.agents.ppo import networks

    ants, steps = inputs.size((4096, 10), (4, 2))
    ant = envs.get_environment("ant", backend="positional")
    env, nets = envs.training.wrap(ant, episode_length=1000), networks.make_ppo_networks(27, ant.action_size)

    def unroll(params, seed):
        start, key = jax.random.split(jax.random.PRNGKey(seed))
        policy = networks.make_inference_fn(nets)((None, params))
        state, data = acting.generate_unroll(env, env.reset(jax.random.split(start, ants)), policy, key, steps)
        seen = state.obs, data.observation, data.action, data.reward, data.extras["policy_extras"]["log_prob"]
        return [jnp.abs(x).mean(axis) for x, axis in zip(seen, (0, 1, 1, 1, 1))]

    return unroll, (fill(inputs, jax.eval_shape(nets.policy_network.init, jax.random.key(0))), np.uint32(1))


@ml(5e-2)
def rlax_impala_train(inputs):
    """IMPALA's learner with V-trace: convolutions and an LSTM over 64 unrolls of 20 Atari frames."""
    import haiku as hk
    import optax
    import rlax

    steps, batch, side, width, actions = inputs.size((20, 64, 84, 256, 18), (3, 2, 36, 8, 4))

    @hk.without_apply_rng
    @hk.transform
    def model(frames, first):
        def torso(x):
            for channels, window, stride in (32, 8, 4), (64, 4, 2), (64, 3, 1):
                x = jax.nn.relu(hk.Conv2D(channels, window, stride, padding="VALID")(x))
            return jax.nn.relu(hk.Linear(2 * width)(hk.Flatten()(x)))

        core = hk.ResetCore(hk.LSTM(width))
        h, _ = hk.dynamic_unroll(core, (hk.BatchApply(torso)(frames / 255), first), core.initial_state(batch))
        return hk.Linear(actions, name="policy")(h), hk.Linear(1, name="baseline")(h)[..., 0]

    def unroll_loss(logits, values, behaviour, taken, rewards, first):
        ratios, ones = rlax.categorical_importance_sampling_ratios(logits[:-1], behaviour, taken), jnp.ones(steps)
        trace = rlax.vtrace_td_error_and_advantage(values[:-1], values[1:], rewards, 0.99 * ~first[1:], ratios)
        policy = rlax.policy_gradient_loss(logits[:-1], taken, trace.pg_advantage, ones)
        return policy + 0.25 * jnp.square(trace.errors).mean() + 0.01 * rlax.entropy_loss(logits[:-1], ones)

    def loss(params, frames, first, *acted):
        return jax.vmap(unroll_loss, 1)(*model.apply(params, frames, first), *acted, first).mean()

    frames = inputs.rng.integers(256, size=(steps + 1, batch, side, side, 4), dtype=np.uint8)
    first = inputs.uniform(steps + 1, batch) < 0.02
    acted = inputs.normal(steps, batch, actions), inputs.integers(actions, steps, batch), inputs.uniform(steps, batch)
    params, tx = fill(inputs, linen_shapes(model, frames, first)), optax.rmsprop(6e-4, decay=0.99, eps=0.1)
    return training(inputs, loss, tx, params, (frames, first, *acted), ["policy/w", "baseline/w"])


@ml(3e-2)
def ott_sinkhorn_grad(inputs):
    """The regularised transport cost between two clouds of 10,000 points in 16 dimensions, and its gradient."""
    from ott.geometry import pointcloud
    from ott.solvers import linear

    points, width = inputs.size((10_000, 16), (24, 3))

    def cost(x, y):
        return linear.solve(pointcloud.PointCloud(x, y)).reg_ot_cost

    return jax.value_and_grad(cost), (inputs.normal(points, width), 0.5 + 2 * inputs.uniform(points, width))


@ml(5e-3)
def pix_augment(inputs):
    """Rotation, crop, flip, colour jitter and blur of 256 images to 224 x 224, with each one's SSIM to its crop."""
    import dm_pix as pix

    batch, side, crop = inputs.size((256, 256, 224), (2, 20, 16))

    def augment(key, image):
        keys = iter(jax.random.split(key, 8))
        image = pix.rotate(image / 255, jax.random.uniform(next(keys), minval=-0.3, maxval=0.3))
        plain = pix.random_flip_left_right(next(keys), pix.random_crop(next(keys), image, (crop, crop, 3)))
        image = pix.random_contrast(next(keys), pix.random_brightness(next(keys), plain, 0.2), 0.6, 1.4).clip(0, 1)
        image = pix.random_hue(next(keys), pix.random_saturation(next(keys), image, 0.6, 1.4), 0.1).clip(0, 1)
        image = pix.gaussian_blur(image, jax.random.uniform(next(keys), minval=0.1, maxval=2.0), 9)
        return image, pix.ssim(image, plain)

    def run(images, seed):
        return jax.vmap(augment)(jax.random.split(jax.random.key(seed), batch), images)

    return run, (inputs.rng.integers(256, size=(batch, side, side, 3), dtype=np.uint8), np.uint32(1))


@science(1e-6)
def pymc_multilevel_nuts_f64(inputs):
    """The radon model with varying intercepts and slopes, on 20,000 houses: 4 draws of 64 vectorised NUTS chains."""
    os.environ.setdefault("PYTENSOR_FLAGS", "cxx=")  # Constants are then folded without a C compiler.
    import pymc as pm
    from numpyro.infer import MCMC, NUTS
    from pymc.sampling.jax import get_jaxified_logp

    houses, counties, chains, draws = inputs.size((20_000, 500, 64, 4), (60, 5, 2, 2))
    county, floor = inputs.integers(counties, houses), inputs.integers(2, houses)
    truth = {"mu_a": 1.5, "mu_b": -0.6, "sigma_a_log__": -1.2, "sigma_b_log__": -1.6, "sigma_log__": -0.36}
    truth |= {"a": 1.5 + inputs.normal(counties, scale=0.3), "b": -0.6 + inputs.normal(counties, scale=0.2)}
    radon = truth["a"][county] + truth["b"][county] * floor + inputs.normal(houses, scale=0.7)
    with pm.Model() as model:
        a, b = (
            pm.Normal(n, pm.Normal(f"mu_{n}", 0, 10), pm.Exponential(f"sigma_{n}", 1), shape=counties) for n in "ab"
        )
        pm.Normal("radon", a[county] + b[county] * floor, pm.Exponential("sigma", 1), observed=radon)
    potential = get_jaxified_logp(model, negative_logp=False)

    def sample(start, seed):
        nuts = NUTS(potential_fn=potential, step_size=0.005, adapt_step_size=False, adapt_mass_matrix=False)
        mcmc = MCMC(
            nuts, num_warmup=0, num_samples=draws, num_chains=chains, chain_method="vectorized", progress_bar=False
        )
        mcmc.run(jax.random.PRNGKey(seed), init_params=start, extra_fields=("num_steps",))
        return [x.mean(0) for x in mcmc.get_samples()], mcmc.get_extra_fields()["num_steps"].mean()

    centres = [truth[variable.name] for variable in model.value_vars]
    return sample, ([x + inputs.normal(chains, *np.shape(x), dtype=F64, scale=0.005) for x in centres], np.uint32(1))


@science(3e-2)  # The solver stops at a gradient of 1e-3, which a rounding can move by an iteration.
def jaxopt_lbfgs_logistic(inputs):
    """Multiclass logistic regression by L-BFGS with its zoom line search, at the size of MNIST."""
    import jaxopt

    rows, width, classes = inputs.size((60_000, 784, 10), (200, 8, 3))
    x = inputs.normal(rows, width) * np.geomspace(0.2, 2, width, dtype=F32)
    labels = np.argmax(2 * x @ inputs.weight(width, classes) + inputs.rng.gumbel(size=(rows, classes)), 1)

    def fit(x, labels):
        solver = jaxopt.LBFGS(jaxopt.objective.l2_multiclass_logreg, maxiter=100)
        weights, state = solver.run(jnp.zeros((width, classes)), l2reg=0.05, data=(x, labels))
        return weights, state.value

    return fit, (x, labels.astype(np.int32))


@science(1e-6)
def lineax_newton_gmres_f64(inputs):
    """A Newton step of implicit advection, diffusion and reaction at 1024 x 1024, by GMRES on the Jacobian operator."""
    import lineax as lx

    def residual(u, old):
        spread = sum(jnp.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1)) - 4 * u
        return u - old - 4 * spread + 2 * (u - jnp.roll(u, 1, 0)) - 0.3 * u * (1 - u)

    def newton(u):
        jacobian = lx.JacobianLinearOperator(residual, u, args=u)
        return u - lx.linear_solve(jacobian, residual(u, u), lx.GMRES(rtol=1e-8, atol=1e-8)).value

    side = inputs.size(1024, 12)
    return newton, (inputs.uniform(side, side).astype(F64),)


@science(5e-3)
def jaxlie_pose_graph(inputs):
    """20 steps of gradient descent on the manifold, for 100,000 poses in SE(3) with 400,000 relative measurements."""
    import jaxlie
    from jaxlie import SE3

    poses, steps = inputs.size((100_000, 20), (12, 2))
    here = np.repeat(np.arange(poses, dtype=np.int32), 4)
    there = (here + 1 + inputs.integers(min(poses - 1, 50), len(here))) % poses

    def run(twists, measured, here, there):
        measured = SE3.exp(measured)

        def cost(pose):
            a, b = SE3(pose.wxyz_xyz[here]), SE3(pose.wxyz_xyz[there])
            return jnp.square((measured.inverse() @ a.inverse() @ b).log()).sum()

        def descend(pose, _):
            value, slope = jaxlie.manifold.value_and_grad(cost)(pose)
            return jaxlie.manifold.rplus(pose, -0.005 * slope), value

        pose, costs = jax.lax.scan(descend, SE3.exp(twists), length=steps)
        return pose.wxyz_xyz, costs

    return run, (inputs.normal(poses, 6, scale=0.3), inputs.normal(len(here), 6, scale=0.3), here, there)


@science(1e-3)
def jaxcfd_decaying_turbulence(inputs):
    """The finite-volume demonstration at 2048 x 2048: 50 steps with van Leer advection and a pressure projection."""
    import jax_cfd.base as cfd

    side, steps = inputs.size((2048, 50), (16, 3))
    grid = cfd.grids.Grid((side, side), domain=((0, 2 * np.pi),) * 2)
    dt = cfd.equations.stable_time_step(2.0, 0.25, 1e-3, grid)  # At a Courant number of 0.5 it blows up.
    step = cfd.equations.semi_implicit_navier_stokes(density=1.0, viscosity=1e-3, dt=dt, grid=grid)
    periodic = cfd.boundaries.periodic_boundary_conditions(2)

    def run(*components):
        velocity = cfd.initial_conditions.wrap_variables(components, grid, (periodic, periodic))
        return [u.data for u in cfd.funcutils.repeated(step, steps)(velocity)]

    waves = np.exp(2j * np.pi * np.arange(1, 6)[:, None] * np.arange(side) / side)
    stream = (waves.T @ (inputs.normal(5, 5) + 1j * inputs.normal(5, 5)) @ waves).real
    curl = np.stack([stream - np.roll(stream, 1, 1), np.roll(stream, 1, 0) - stream])
    return run, tuple((2 * curl / np.abs(curl).max()).astype(F32))


@science(2e-2)
def tensorcircuit_vqe_grad(inputs):
    """The gradient of a transverse-field Ising chain's energy, under 3 layers of ZZ and X rotations on 20 qubits."""
    import tensorcircuit as tc

    qubits, depth = inputs.size((20, 3), (4, 2))
    backend = tc.set_backend("jax")

    def energy(angles):
        circuit = tc.Circuit(qubits)
        for i in range(qubits):
            circuit.h(i)
        for layer in range(depth):
            for i in range(qubits - 1):
                circuit.rzz(i, i + 1, theta=angles[layer, 0, i])
            for i in range(qubits):
                circuit.rx(i, theta=angles[layer, 1, i])
        coupling = sum(circuit.expectation_ps(z=[i, i + 1]) for i in range(qubits - 1))
        return backend.real(coupling - sum(circuit.expectation_ps(x=[i]) for i in range(qubits)))

    return backend.value_and_grad(energy), (inputs.normal(depth, 2, qubits, scale=0.3),)


@science(5e-3)
def dinosaur_held_suarez(inputs):
    """The primitive equations under Held-Suarez forcing at T42 with 24 layers: 24 filtered steps of IMEX SIL3."""
    import_without("dinosaur", "cupy")
    from dinosaur import coordinate_systems, held_suarez, primitive_equations, scales, sigma_coordinates
    from dinosaur import time_integration as integration
    from dinosaur.spherical_harmonic import Grid

    make_grid, layers, steps = inputs.size((Grid.T42, 24, 24), (Grid.T21, 3, 2))
    grid, specs = make_grid(), primitive_equations.PrimitiveEquationsSpecs.from_si()
    coords = coordinate_systems.CoordinateSystem(grid, sigma_coordinates.SigmaCoordinates.equidistant(layers))
    temperature, dt = np.full(layers, 288.0), specs.nondimensionalize(10 * scales.units.minute)
    dynamics = primitive_equations.PrimitiveEquations(temperature, np.zeros(grid.modal_shape), coords, specs)
    equations = integration.compose_equations([dynamics, held_suarez.HeldSuarezForcing(coords, specs, temperature)])
    filters = [integration.exponential_step_filter(grid, dt, tau=0.0087504, order=1.5, cutoff=0.8)]
    step = integration.step_with_filters(integration.imex_rk_sil3(equations, dt), filters)

    def run(*fields):
        state = integration.repeated(step, steps)(primitive_equations.State(*fields))
        fields = state.vorticity, state.divergence, state.temperature_variation, state.log_surface_pressure
        return [grid.to_nodal(field) for field in fields]

    def weather(count, scale):
        degree = grid.modal_mesh[1]
        spectrum = grid.mask * (degree > 0) * np.exp(-np.square(degree / 10))
        return (inputs.normal(count, *grid.modal_shape, scale=scale) * spectrum).astype(F32)

    pressure = weather(1, 2e-3)
    pressure[0, 0, 0] = np.log(specs.nondimensionalize(1e5 * scales.units.pascal)) * np.sqrt(4 * np.pi)
    return run, (weather(layers, 2e-2), weather(layers, 5e-3), weather(layers, 1.0), pressure)


@science(1e-8)
def s2fft_smoothing_f64(inputs):
    """A real map on the sphere, at band limit 256, is transformed, smoothed by a Gaussian beam and transformed back."""
    s2fft = import_without("s2fft", "torch")
    limit = inputs.size(256, 8)
    degree = np.arange(limit)[:, None]

    def smooth(sky):
        harmonics = s2fft.forward(sky, limit, reality=True, method="jax")
        beam = np.exp(-2 * degree * (degree + 1) / limit**2)
        power = jnp.square(jnp.abs(harmonics)).sum(1)
        return s2fft.inverse(harmonics * beam, limit, reality=True, method="jax"), power

    return smooth, (inputs.normal(limit, 2 * limit - 1, dtype=F64),)
