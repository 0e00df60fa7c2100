import pytest

from code_agent.faults import model_fault


@pytest.mark.parametrize(
    ("status", "said", "code"),
    [
        (429, "Limit reached (project_spend_limit_exceeded)", "quota"),
        (429, "No funds (credit_balance_exhausted)", "quota"),
        (400, "You have reached your specified API usage limits", "quota"),
        (429, "Rate limit reached (rate_limit_exceeded)", "rate_limit"),
        (409, "Another request holds the lock", "unavailable"),
    ],
)
def test_the_providers_documented_errors(status, said, code):
    assert model_fault(status, said).code == code
