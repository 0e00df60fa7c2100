"""What programs import and pass. A change here needs a line in the changelog."""

import dataclasses

import code_agent
from code_agent import testing
from code_agent.options import Options


def words(text):
    return set(text.split())


def test_the_packages_names():
    assert set(code_agent.__all__) == words("""
        Adapter Agent Allow ApprovalRequest Backend BatchSummary Capabilities Check ClaudeCodeAgent
        CodeAgentError CodexAgent CompositeBackend ConfigError ConflictError Conversation Denial Deny
        DiffEvent ElicitationRequest Entry ErrorEvent Event FileChange FileInfo FileWriteEvent
        FilesystemBackend FunctionStore Hunk Image Memory MemoryStore Message MetricEvent ModelApprover
        NativeAgent Note PersistentBackend ReasoningEvent Result RunOptions
        SQLiteStore SandboxBackend Session Shell
        Standings StateBackend StatusEvent Store Task TaskError Todo TodoEvent TokenEvent Tool ToolCall
        ToolCallEvent ToolContext ToolOutput ToolResultEvent UnsupportedError Usage createAgent create_agent
        event_json query race register_provider run_batch tool Budget Cause Checkpoints
    """)
    assert all(getattr(code_agent, name) for name in code_agent.__all__)
    assert code_agent.createAgent is code_agent.create_agent
    assert set(testing.__all__) == words("""
        Request ScriptedModel Step Usage built_environment call drop edit fail patch read say shell stall
        think write
    """)


def test_the_options():
    assert set(Options.model_fields) == words("""
        repo_path additional_directories isolation backend include_ignored check check_timeout env model
        reasoning profile temperature max_output_tokens system_prompt permission_mode tools on_approval
        approval_timeout network private_addresses sandbox trust_repo mcp on_elicitation custom_tools memory
        agents team output_schema max_turns max_cost_usd max_total_tokens timeout stall_timeout resume fork
        session_id api_key base_url auth vendor on_event on_stderr debug trace_content hooks
    """)


def test_the_fields_of_a_result():
    names = {each.name for each in dataclasses.fields(code_agent.Result) if not each.name.startswith("_")}
    assert names == words("""
        task_id session_id adapter repo_path status text output error patch files tool_calls denials todos
        usage duration_s check team change outside_patch unrestorable
    """)


def test_the_kinds_of_event():
    schema = code_agent.event_json().json_schema()
    assert set(schema["discriminator"]["mapping"]) == words("""
        diff error file_write metric reasoning status todo token tool_call tool_result
    """)
