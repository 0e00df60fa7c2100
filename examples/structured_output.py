"""A read-only review whose answer is a checked pydantic model."""

from typing import Literal

from pydantic import BaseModel

from code_agent import create_agent


class Finding(BaseModel):
    path: str
    severity: Literal["low", "high"]
    problem: str


class Review(BaseModel):
    findings: list[Finding]


result = create_agent().prompt_sync("Review this folder", permission_mode="strict", output_schema=Review)
result.raise_for_status()
for finding in result.output.findings:
    print(f"{finding.severity}: {finding.path}: {finding.problem}")
