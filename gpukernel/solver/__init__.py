"""One solver for every formulation. It knows no kernel, label, file or device."""

from gpukernel.solver.monitor import Monitor
from gpukernel.solver.program import Program, Solution
from gpukernel.solver.solve import solve
from gpukernel.solver.start import feasible

__all__ = ["Monitor", "Program", "Solution", "feasible", "solve"]
