"""Show each edit as a diff, and ask before it is made."""

from code_agent import Allow, Deny, create_agent


def approve(request):
    print(f"{request.name} needs approval: {request.reason}\n{request.diff or request.input}")
    answer = input("Allow it? [y]es, [a]lways, or say why not: ").strip()
    return Allow(always=answer == "a") if answer in ("y", "a") else Deny(answer)


result = create_agent().prompt_sync(
    "Add a NOTES.md and a TODO.md", permission_mode="strict", on_approval=approve
)
result.raise_for_status()
print("\nChanged:", [file.path for file in result.files])
print("Denied:", [denial.reason for denial in result.denials])
