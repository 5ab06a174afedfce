"""Restores lost tool spans from tool execution logs."""
