"""What frameworks answer, in the place of a result, to a call that they did not run.

Each pattern must match from the first character of the answer, and is taken from the package that
its key names. Any instrumentation can carry any framework's answers, so they are listed together.
"""

import re
from typing import Final

REFUSALS: Final = {
    "agent-framework-core": (
        r"Error: (?:Requested function \S+ not found|Argument parsing failed)",
        r"Error: Tool call invocation was rejected by user",
    ),
    "agno": (
        r"Error: The requested tool does not exist",
        r"Error while decoding function arguments",
        r"Function call was rejected by the user",
        r"Tool call limit reached\. Tool call \S+ not executed",
    ),
    "ai (Vercel)": (
        r"(?:AI_NoSuchToolError: )?Model tried to call unavailable tool ",
        r"(?:AI_InvalidToolInputError: )?Invalid input for tool \S+: ",
        r'\{"type": ?"execution-denied"|\{"denied": ?true\}',
    ),
    "anthropic": (r"Error: Tool '\S+' not found$",),
    "crewai": (
        r"Error executing tool: Tool '.+' arguments validation failed",
        r"Error: Failed to parse tool arguments as JSON",
        r"Tool not found$",
    ),
    "google-adk": (
        r"Invoking `\S+\(\)` failed as (?:no tool with that name|the following mandatory input)",
        r"This tool call (?:is rejected|requires confirmation)",
    ),
    "haystack-ai": (r"Tool '\S+' not found\. Available tools: ",),
    "langchain, langgraph": (
        r"Error: \S+ is not a valid tool, try one of ",
        r"Error invoking tool '\S+' with kwargs ",
        r"User rejected the tool call for `",
        r"Tool call limit exceeded\. Do not ",
        r"Returning structured response: ",
    ),
    "llama-index-core": (r"Tool \S+ not found\. Please select a tool that is available",),
    "openai-agents": (r"Tool '\S+' not found\.$", r"Tool execution was not approved\.$"),
    "pydantic-ai": (
        r"The tool call was denied\.$",
        r"Unknown tool name: '\S+'\. (?:No tools a|A)vailable",
        r'\[\{"type": ?"\w+", ?"loc": ?\[',
        r"Final result processed\.$|Output tool not used - |Tool not executed - a final result",
    ),
    "semantic-kernel": (
        r"The tool call with name `\S+` is not part of the provided tools",
        r"The tool call arguments are malformed\. ",
        r"Missing required argument\(s\): \[",
    ),
    "smolagents": (r"Error:\s+Argument \S+ is not in the tool's input schema",),
    "strands-agents": (r"Unknown tool: \S+$", r"Error: Validation failed for input parameters: "),
}
# Frameworks wrap the text in a part, or in an object that marks it as an error.
_WRAPPER: Final = (
    r'(?:\[?\{(?:"type": ?"[\w-]+", ?)?"(?:text|value|error|content|result|output)": ?)?"?'
)
_PATTERNS: Final = "|".join(pattern for patterns in REFUSALS.values() for pattern in patterns)
is_refusal: Final = re.compile(_WRAPPER + "(?:" + _PATTERNS.replace("$", r'"?\}?\]?$') + ")").match
