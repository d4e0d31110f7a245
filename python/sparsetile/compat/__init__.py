"""Drop-in modules with other libraries' signatures, layouts and conventions."""
