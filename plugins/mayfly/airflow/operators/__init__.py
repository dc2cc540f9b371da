"""
Mayfly's operators. The four for Pulumi are public, and each of the others is one task of a job's DAG.

Each imports the code that does its work inside its methods, since Airflow imports these modules at every parse.
"""

from mayfly.airflow.operators.pulumi import (
    PulumiDestroyOperator,
    PulumiPreviewOperator,
    PulumiRefreshOperator,
    PulumiUpOperator,
)

__all__ = ["PulumiDestroyOperator", "PulumiPreviewOperator", "PulumiRefreshOperator", "PulumiUpOperator"]
