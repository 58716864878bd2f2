"""A program of sheets and the code that a back end generates for it, for people to read."""

from collections.abc import Iterator

from widelimit.kernels.backends import machine
from widelimit.kernels.compiler import sheets
from widelimit.kernels.compiler.sheets import Instruction, Run, SheetProgram
from widelimit.kernels.recursion.equations import Equation
from widelimit.kernels.support.formulas.lowering import scalars

_WAYS: dict[type, str] = {
    sheets.InnerProducts: "x1 @ x2.T / channels, by BLAS",
    sheets.PixelSum: "a sum over the pixels of {}, by a matrix on each side",
    sheets.TwoFunctions: "E[phi(u) psi(v)] of {}, by Mehler's series",
}


def of(program: SheetProgram, backend: str) -> tuple[list[str], str]:
    """The lines of a comment, and then the code of each unit that is compiled."""
    numbers: dict[Equation, int] = {}
    units: dict[str, int] = {}

    def sheet(equation: Equation) -> str:
        return f"K{numbers.setdefault(equation, len(numbers))}"

    def described(instruction: Instruction | Run) -> Iterator[str]:
        if isinstance(instruction, Instruction):
            equation = instruction.equation
            way = _WAYS[type(instruction)].format(*map(sheet, equation.operands))
            yield f"  {equation.label}: {sheet(equation)} = {way}"
            return
        texts = machine.module(backend).source(instruction)
        called = [units.setdefault(text, len(units) + 1) for text in texts]
        yield f"  for each entry, in units {', '.join(map(str, dict.fromkeys(called)))}:"
        yield from (f"    r{n} = {sheet(each)}" for each, n in instruction.reads.items())
        for each, n in instruction.earlier.items():
            yield f"    r{n} = {sheet(each)}, a step earlier on both sides"
        for equation, step, _ in instruction.steps:
            reads = [f"r{n}" for n in (step.source, step.other) if n is not None]
            reads += [f"{name}={step.constants[name]}" for name in scalars(step.formula)]
            yield f"    {equation.label}: r{step.target} = step({', '.join(reads)})"
        yield from (f"    {sheet(each)} = r{n}" for each, n in instruction.writes.items())

    lines = ["Each K is a sheet: a covariance with a row or a column for each pixel of each input."]
    if program.body:
        lines.append("For each step of the sequences, which are aligned at their ends:")
        lines += [line for each in program.body for line in described(each)]
        lines.append("After the last step:")
    lines += [line for each in program.head for line in described(each)]
    comment = "//" if backend == "cupy" else "#"
    return lines, "\n\n".join(f"{comment} Unit {n}\n{text}" for text, n in units.items())
