"""The soak's model, in a process of its own. It prints its URL, then what is wrong with any request."""

import json
import sys

from jobs import MARK, Job

from code_agent.testing import ScriptedModel, drop, fail, say


class Auditor(ScriptedModel):
    def __init__(self, seed):
        super().__init__(record=False)
        self.seed, self.dropped = seed, set()

    def _answer(self, request):
        _, count = super()._answer(request)
        marks = set(MARK.findall(json.dumps(request.body)))
        if len(marks) != 1:
            print(f"A request holds the marks of the tasks {sorted(marks)}.", flush=True)
            return [fail(400)], count
        job = Job.of(self.seed, int(marks.pop()))
        if request.api_key != job.key or "sk-made-up" in request.text:
            print(f"Task {job.number} sent another task's key, or showed the model one.", flush=True)
        replies = job.replies(request.user_text)
        if (
            job.fault == "drop"
            and request.replies == int(job.moment * len(replies))
            and job not in self.dropped
        ):
            self.dropped.add(job)
            return [say("Half a th"), drop()], count
        return replies[min(request.replies, len(replies) - 1)], count


with Auditor(int(sys.argv[1])) as model:
    print(model.url, flush=True)
    sys.stdin.read()
