"""The report by topic. Each module has its figures, and ``build_sections`` yields those sections that apply."""
