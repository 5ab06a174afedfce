"""Data that releases have stored, which every later commit must open."""
