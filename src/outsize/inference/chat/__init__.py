"""What agents need of a chat: tools, reasoning and structured output."""
