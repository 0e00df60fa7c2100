"""The config file chooses the vendor; the code and the rules stay the same.

python swap_by_config.py [CONFIG]   # by default agent.toml, which needs OPENAI_API_KEY
"""

import sys
from pathlib import Path

from code_agent import create_agent

config = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_name("agent.toml")
result = create_agent(config).prompt_sync("Summarise this folder in one sentence")
result.raise_for_status()
print(f"{result.adapter}: {result.text}")
print("Denied:", [denial.name for denial in result.denials])
