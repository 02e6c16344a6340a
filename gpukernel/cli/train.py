"""`gpukernel train`."""

import argparse

from gpukernel.cli import console, options

EXAMPLES = """\
  gpukernel train circles
  gpukernel train penguins.csv --target species --model penguins.safetensors
  gpukernel train housing.csv --task svr --target median_house_value
  gpukernel train a9a.svm.gz --test a9a.t.svm.gz -C 1 --gamma 0.05 --json
  gpukernel train dna.fasta --kernel "Normalized(Spectrum(5))"
  gpukernel train configs/demo.toml -C 100
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_training(parser)


def run(args: argparse.Namespace) -> None:
    from gpukernel.cli import job as jobs

    job = jobs.prepare(args)
    console.show(*jobs.report(job, jobs.fit(job)), as_json=args.json)
