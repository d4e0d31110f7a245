#pragma once

#define SPARSETILE_API __attribute__((visibility("default")))
