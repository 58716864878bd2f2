"""How to cite a run. A test holds these to CITATION.cff, which an installed package lacks."""

import datetime
from typing import NamedTuple

from widelimit._version import __version__
from widelimit.verify.suite.run import Report

AUTHOR = "The widelimit developers"
TITLE = "widelimit: derive and verify the Gaussian-process limits of wide neural networks"


class Paper(NamedTuple):
    authors: str
    title: str
    year: int
    conference: str = "ICLR"


PAPERS = (
    Paper(
        "Roman Novak, Lechao Xiao, Jaehoon Lee, Yasaman Bahri, Greg Yang, Jiri Hron, "
        "Daniel A. Abolafia, Jeffrey Pennington and Jascha Sohl-Dickstein",
        "Bayesian Deep Convolutional Networks with Many Channels are Gaussian Processes",
        2019,
    ),
    Paper(
        "Alexander G. de G. Matthews, Jiri Hron, Mark Rowland, Richard E. Turner and "
        "Zoubin Ghahramani",
        "Gaussian Process Behaviour in Wide Deep Neural Networks",
        2018,
    ),
    Paper(
        "Arthur Jacot, Franck Gabriel and Clément Hongler",
        "Neural Tangent Kernel: Convergence and Generalization in Neural Networks",
        2018,
        "NeurIPS",
    ),
    Paper(
        "Jaehoon Lee, Lechao Xiao, Samuel S. Schoenholz, Yasaman Bahri, Roman Novak, "
        "Jascha Sohl-Dickstein and Jeffrey Pennington",
        "Wide Neural Networks of Any Depth Evolve as Linear Models Under Gradient Descent",
        2019,
        "NeurIPS",
    ),
    Paper(
        "Alberto Bietti and Francis Bach",
        "Deep Equals Shallow for ReLU Networks in Kernel Regimes",
        2021,
    ),
    Paper(
        "Jiri Hron, Yasaman Bahri, Jascha Sohl-Dickstein and Roman Novak",
        "Infinite Attention: NNGP and NTK for Deep Attention Networks",
        2020,
        "ICML",
    ),
    Paper(
        "Sina Alemohammad, Zichao Wang, Randall Balestriero and Richard Baraniuk",
        "The Recurrent Neural Tangent Kernel",
        2021,
    ),
    Paper(
        "Simon S. Du, Kangcheng Hou, Barnabás Póczos, Ruslan Salakhutdinov, Ruosong Wang and "
        "Keyulu Xu",
        "Graph Neural Tangent Kernel: Fusing Graph Neural Networks with Graph Kernels",
        2019,
        "NeurIPS",
    ),
    Paper(
        "Greg Yang",
        "Tensor Programs I: Wide Feedforward or Recurrent Neural Networks of Any Architecture are "
        "Gaussian Processes",
        2019,
        "NeurIPS",
    ),
)


def in_text(report: Report, day: datetime.date) -> str:
    return f"{AUTHOR}. {TITLE}. {_note(report, day)}."


def bibtex(report: Report, day: datetime.date) -> str:
    # The inner braces keep BibTeX from splitting the name and from changing the title's case.
    fields = {"author": f"{{{AUTHOR}}}", "title": f"{{{TITLE}}}", "note": _note(report, day)}
    lines = [f"  {name} = {{{value}}}," for name, value in fields.items()]
    return "\n".join(["@misc{widelimit,", *lines, "}"])


def _note(report: Report, day: datetime.date) -> str:
    return f"Version {__version__}, run on {day} with seed {report.seed} at {report.effort} effort"
