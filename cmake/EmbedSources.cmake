# cmake -DROOT=<src> -DFILES=<paths under it> -DOUTPUT=<file.cpp> -P EmbedSources.cmake
# Writes the definition of gpu::embedded_sources().

set(entries "")
foreach(path IN LISTS FILES)
  file(READ ${ROOT}/${path} text)
  string(APPEND entries "    {\"${path}\", R\"embedded(${text})embedded\"},\n")
endforeach()

file(WRITE ${OUTPUT} "#include \"gpu/embedded_sources.h\"

std::span<const sparsetile::gpu::EmbeddedSource> sparsetile::gpu::embedded_sources() {
  static constexpr EmbeddedSource kSources[] = {
${entries}  };
  return kSources;
}
")
