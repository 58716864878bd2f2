"""Matthews et al.: a Bayesian network of three layers of 50 against its GP."""

import warnings
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import scipy

from widelimit.kernels.inference.posterior import posterior
from widelimit.kernels.inference.predicting import Posterior
from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.network import Network
from widelimit.kernels.support import extras
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import AccuracyWarning, InputError
from widelimit.limits.posterior import GROUPS, finite_posterior
from widelimit.verify import datasets
from widelimit.verify.reproductions import experiment
from widelimit.verify.reproductions.experiment import LabelledInputs, Reproduced, Run, Step
from widelimit.verify.reproductions.findings import Measured, PaperFinding

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_WIDTH, _DEPTH = 50, 3
_VARIANCES = 0.8, 0.2, 0.1  # of weights, biases and noise
_CLOSE = (-np.inf, 0.25)  # of the GP's predictive standard deviation
_AGREE = (-np.inf, 0.03)
_AS_GOOD = (-0.1, 0.1)  # nats for each test input
_YACHT_TRAINING = 100
# The first is compared with the GP. Snelson's one input leaves prior draws an effective share of
# about 1%, which costs far less than NUTS. Yacht's six leave them a single effective draw.
_BOTH = "nuts", "importance"
_METHODS = {"1-D": _BOTH, "XOR": _BOTH, "Snelson": ("importance",), "yacht": ("nuts",)}


class ChainLengths(NamedTuple):
    chains: int
    warmup: int
    draws: int


class PosteriorsSize(NamedTuple):
    prior_draws: int
    few_inputs: ChainLengths
    yacht: ChainLengths  # a draw takes up to 1,023 gradients


DEFAULT = PosteriorsSize(100_000, ChainLengths(4, 100, 300), ChainLengths(2, 25, 100))
FULL = PosteriorsSize(2_000_000, ChainLengths(4, 1000, 5000), ChainLengths(4, 1000, 5000))


class RegressionSet(NamedTuple):
    train: LabelledInputs
    test_x: Array
    test_y: Array | None = None
    stored: Any = None  # the authors' results. Where there are none, the variances are fitted


def problems(
    snelson: LabelledInputs | None, yacht: LabelledInputs | None, seed: int
) -> dict[str, RegressionSet]:
    found = {}
    stored = datasets.matthews_posteriors()
    for name, key in (("1-D", "line"), ("XOR", "xor")):
        x, y, test = (np.array(stored[key][part]) for part in ("x_train", "y_train", "x_test"))
        found[name] = RegressionSet(LabelledInputs(x, y), test, stored=stored[key])
    if snelson:
        if snelson.x.shape[1:] != (1,) or len(snelson.x) < 4:
            raise InputError(f"Snelson's set is 200 rows of x and y; got x of {snelson.x.shape}")
        x = snelson.x - 3
        y = snelson.y
        found["Snelson"] = RegressionSet(LabelledInputs(x[::2], y[::2]), x[1::2], y[1::2])
    if yacht:
        if yacht.x.shape[1:] != (6,) or len(yacht.x) < _YACHT_TRAINING + 2:
            raise InputError(f"the yacht set is 308 rows of 7 numbers; got x of {yacht.x.shape}")
        generator = np.random.default_rng(seed)
        table = datasets.standardise(generator.permutation(np.column_stack(yacht)).T).T
        x = table[:, :-1]
        y = table[:, -1] + generator.normal(0, 0.1, len(table))
        n = _YACHT_TRAINING
        found["yacht"] = RegressionSet(LabelledInputs(x[:n], y[:n]), x[n:], y[n:])
    return found


def network(weight_var: float, bias_var: float) -> Network:
    """The authors' nonlinearity is sqrt(2) ReLU, whose factor is folded into the weights."""
    first, later = (nn.Dense(weight_var=v * weight_var, bias_var=bias_var) for v in (1, 2))
    return Network(first, nn.Repeat(_DEPTH, nn.Activation("relu"), later))


def _gp(train: LabelledInputs, weight_var: float, bias_var: float, noise_var: float) -> Posterior:
    net = network(weight_var, bias_var)
    return posterior(net, *train, noise_var=noise_var, backend="numpy", progress=False)


def _limit(problem: RegressionSet) -> dict[str, Any]:
    variances = np.array(_VARIANCES)
    if problem.stored is None:

        def misfit(logs: Array) -> float:
            return -float(_gp(problem.train, *np.exp(logs)).log_evidence or 0)

        best = scipy.optimize.minimize(misfit, np.log(variances), bounds=[(-8, 3)] * 3)
        variances = np.exp(best.x)
    gp = _gp(problem.train, *variances)
    at = gp.predict(problem.test_x)
    fitted = {"variances": variances, "log_evidence": gp.log_evidence}
    return fitted | {"mean": at.mean, "variance": at.variance}


def reproduce(run: Run, size: PosteriorsSize, given: dict[str, RegressionSet]) -> Reproduced:
    extras.imported("pyro", "torch", "this experiment")
    limits = run.each("GPs", given, lambda name: _limit(given[name]))

    def finite(key: tuple[str, str]) -> dict[str, Any]:
        name, method = key
        problem = given[name]
        *scales, noise_var = limits[name]["variances"]
        chains = size.few_inputs if problem.stored else size.yacht
        # The verdicts carry its doubts.
        with warnings.catch_warnings(action="ignore", category=AccuracyWarning):
            found = finite_posterior(
                network(*scales),
                *problem.train,
                width=_WIDTH,
                noise_var=noise_var,
                seed=run.seed_for(*key),
                method=method,
                draws=chains.draws if method == "nuts" else size.prior_draws,
                chains=chains.chains,
                warmup=chains.warmup,
            )
        numbers = vars(found) | vars(found.predict(problem.test_x))
        public = {field: value for field, value in numbers.items() if not field.startswith("_")}
        kept = {field: value for field, value in public.items() if value is not None}
        return kept | {"doubt": "; ".join(found.doubts)}

    keys = [(name, method) for name in given for method in _METHODS[name]]
    steps = run.each("finite networks", keys, finite)
    findings = []
    numbers = {}
    for name, problem in given.items():
        methods = {method: step for (owner, method), step in steps.items() if owner == name}
        findings += _findings(name, problem, limits[name], methods)
        numbers[name] = {"x_test": problem.test_x, "gp": limits[name]} | methods
    return Reproduced(findings, numbers, _figure(given, numbers))


def _mean_gap(first: Array, second: Array, stderr: Array, unit: Array | float = 1) -> Measured:
    """The errors at different inputs are taken as fully correlated, which is the worst case."""
    error = float(np.mean(stderr / unit))
    return Measured(float(np.mean(abs(first - second) / unit)), ((error**2, GROUPS - 1),))


def _findings(
    name: str, problem: RegressionSet, gp: Step, methods: dict[str, Step]
) -> list[PaperFinding]:
    net = methods[_METHODS[name][0]]
    noise_var = gp["variances"][2]
    gap = _mean_gap(net["mean"], gp["mean"], net["stderr"], np.sqrt(gp["variance"] + noise_var))
    doubt = str(net["doubt"])
    quantity = "mean gap between the means"
    findings = [
        PaperFinding(
            f"{name}: the network is near its GP", f"{quantity}, in sd", gap, _CLOSE, doubt
        )
    ]
    if problem.test_y is not None:
        ours, limit = (
            scipy.stats.norm.logpdf(problem.test_y, s["mean"], np.sqrt(s["variance"] + noise_var))
            for s in (net, gp)
        )
        statement = f"{name}: it predicts as well as its GP"
        gain = Measured.mean(np.asarray(ours - limit))
        return [*findings, PaperFinding(statement, "gain in log density", gain, _AS_GOOD, doubt)]
    prior = methods["importance"]
    hmc = np.array(problem.stored["hmc_mean"])
    both = _mean_gap(net["mean"], prior["mean"], np.hypot(net["stderr"], prior["stderr"]))
    doubts = "; ".join(filter(None, (doubt, str(prior["doubt"]))))
    findings.append(PaperFinding(f"{name}: the two methods agree", quantity, both, _AGREE, doubts))
    for method, step in methods.items():
        gap = _mean_gap(step["mean"], hmc, step["stderr"])
        statement = f"{name}: {method} agrees with the authors' HMC"
        findings.append(PaperFinding(statement, quantity, gap, _AGREE, str(step["doubt"])))
    return findings


def _figure(given: dict[str, RegressionSet], numbers: dict[str, Any]) -> "Figure":
    figure = experiment.figure(3.3 * len(given), 3.6)
    for axes, (name, problem) in zip(figure.subplots(1, len(given)), given.items(), strict=True):
        gp = numbers[name]["gp"]
        net = numbers[name][_METHODS[name][0]]
        if problem.test_x.shape[1] == 1:
            order = problem.test_x[:, 0].argsort()
            x = problem.test_x[order, 0]
            for step, colour, label in ((gp, "C1", "GP"), (net, "C0", "network")):
                mean = step["mean"][order]
                reach = 2 * np.sqrt(step["variance"][order])
                axes.plot(x, mean, colour, label=f"{label}, 2 sd")
                axes.fill_between(x, mean - reach, mean + reach, color=colour, alpha=0.2, lw=0)
            axes.plot(*problem.train, "k.", ms=3)
            axes.set(xlabel="x", ylabel="output")
        else:
            axes.axline((0, 0), slope=1, color="C1", lw=1)
            axes.plot(gp["mean"], net["mean"], "C0.", label="network")
            if problem.stored:
                axes.plot(gp["mean"], problem.stored["hmc_mean"], "k+", ms=4, label="the authors'")
            axes.set(xlabel="the GP's mean", ylabel="the network's mean")
        axes.set_title(name)
        axes.legend(frameon=False, fontsize=8)
    return figure
