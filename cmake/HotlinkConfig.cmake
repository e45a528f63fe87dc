# hotlink_optimize(<target> TRAIN [<argument>...] | COMMAND <command>... | PROFILE <path>...
#                  [DEPENDS <file>...] [OPTIONS <option>...])
#
# Links <target> through hotlink. See docs/build-systems.md.

if(CMAKE_VERSION VERSION_LESS 3.19)
  set(Hotlink_FOUND FALSE)
  set(Hotlink_NOT_FOUND_MESSAGE "hotlink needs CMake 3.19 or later")
  return()
endif()
cmake_policy(PUSH)
cmake_policy(VERSION 3.19...3.25)

find_program(Hotlink_EXECUTABLE hotlink HINTS "${CMAKE_CURRENT_LIST_DIR}/../../../bin" NO_CMAKE_FIND_ROOT_PATH REQUIRED)
execute_process(COMMAND "${Hotlink_EXECUTABLE}" linker-dir
  OUTPUT_VARIABLE _hotlink_folder OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
set(Hotlink_LINKER_DIR "${_hotlink_folder}" CACHE INTERNAL "The folder in which hotlink is the linker")

function(hotlink_optimize target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "TRAIN;COMMAND;PROFILE;DEPENDS;OPTIONS")
  if("TRAIN" IN_LIST ARGN)
    set(arg_COMMAND ${target}-instrumented ${arg_TRAIN})
  endif()
  get_target_property(type ${target} TYPE)
  if(DEFINED arg_UNPARSED_ARGUMENTS OR NOT (DEFINED arg_COMMAND OR DEFINED arg_PROFILE))
    message(FATAL_ERROR "hotlink_optimize(${target}): give TRAIN, COMMAND or PROFILE")
  elseif(DEFINED arg_COMMAND AND NOT type STREQUAL "EXECUTABLE")
    message(FATAL_ERROR "hotlink_optimize(${target}): only an executable can be trained here; give a library a PROFILE")
  endif()

  target_link_options(${target} PRIVATE "-B${Hotlink_LINKER_DIR}")
  foreach(name IN ITEMS COMMAND PROFILE DEPENDS OPTIONS)
    set_property(TARGET ${target} PROPERTY HOTLINK_${name} "${arg_${name}}")
  endforeach()
  # Wait for the end of the directory, by when the target has all of its sources and settings.
  cmake_language(EVAL CODE "cmake_language(DEFER CALL _hotlink_finish [[${target}]])")
endfunction()

function(_hotlink_finish target)
  get_target_property(command ${target} HOTLINK_COMMAND)
  get_target_property(profiles ${target} HOTLINK_PROFILE)
  get_target_property(options ${target} HOTLINK_OPTIONS)
  if(command)
    set(trained "${CMAKE_CURRENT_BINARY_DIR}/${target}.profile")
    _hotlink_add_instrumented(${target} "${trained}")
    _hotlink_add_training(${target} "${trained}" "${command}")
    _hotlink_pass(${target} "profile=${trained}")
  endif()
  foreach(profile IN LISTS profiles)
    get_filename_component(profile "${profile}" ABSOLUTE)
    file(GLOB contents "${profile}/*")
    set_property(TARGET ${target} APPEND PROPERTY LINK_DEPENDS "${profile}" ${contents})
    _hotlink_pass(${target} "profile=${profile}")
  endforeach()
  foreach(option IN LISTS options)
    _hotlink_pass(${target} "${option}")
  endforeach()
endfunction()

# -Wl would split a value at its commas.
function(_hotlink_pass target option)
  target_link_options(${target} PRIVATE "SHELL:-Xlinker \"--hotlink-${option}\"")
endfunction()

# The target's link waits for the training, so its sources move to an object library that both links share.
function(_hotlink_add_instrumented target profile)
  get_target_property(sources ${target} SOURCES)
  add_library(${target}-objects OBJECT ${sources})
  _hotlink_copy_properties(${target} ${target}-objects
    COMPILE_DEFINITIONS COMPILE_FEATURES COMPILE_FLAGS COMPILE_OPTIONS INCLUDE_DIRECTORIES PRECOMPILE_HEADERS
    C_STANDARD C_EXTENSIONS C_VISIBILITY_PRESET CXX_STANDARD CXX_EXTENSIONS CXX_VISIBILITY_PRESET
    VISIBILITY_INLINES_HIDDEN POSITION_INDEPENDENT_CODE UNITY_BUILD AUTOMOC AUTOUIC AUTORCC)
  get_target_property(dependencies ${target} MANUALLY_ADDED_DEPENDENCIES)
  if(dependencies)
    add_dependencies(${target}-objects ${dependencies})
  endif()
  # An object library does not pass on the objects that it was given.
  list(FILTER sources INCLUDE REGEX "TARGET_OBJECTS:|\\.o$")
  list(APPEND sources "$<TARGET_OBJECTS:${target}-objects>")
  set_property(TARGET ${target} PROPERTY SOURCES ${sources})

  add_executable(${target}-instrumented ${sources})
  _hotlink_copy_properties(${target} ${target}-instrumented
    LINK_DEPENDS LINK_DIRECTORIES LINK_FLAGS LINK_OPTIONS LINKER_LANGUAGE LINKER_TYPE ENABLE_EXPORTS BUILD_RPATH
    POSITION_INDEPENDENT_CODE RUNTIME_OUTPUT_DIRECTORY CROSSCOMPILING_EMULATOR)
  foreach(configuration IN LISTS CMAKE_BUILD_TYPE CMAKE_CONFIGURATION_TYPES)
    string(TOUPPER "LINK_FLAGS_${configuration}" property)
    _hotlink_copy_properties(${target} ${target}-instrumented ${property})
  endforeach()
  _hotlink_pass(${target}-instrumented "instrument=${profile}")
endfunction()

function(_hotlink_add_training target profile command)
  get_target_property(inputs ${target} HOTLINK_DEPENDS)
  add_custom_command(OUTPUT "${profile}.stamp"
    COMMAND "${CMAKE_COMMAND}" -E rm -rf "${profile}"
    COMMAND ${command}
    COMMAND "${CMAKE_COMMAND}" -E touch "${profile}.stamp"
    DEPENDS ${target}-instrumented ${inputs}
    COMMENT "Training ${target}"
    VERBATIM)
  add_custom_target(${target}-train DEPENDS "${profile}.stamp")
  add_dependencies(${target} ${target}-train)
  set_property(TARGET ${target} APPEND PROPERTY LINK_DEPENDS "${profile}.stamp")
endfunction()

function(_hotlink_copy_properties from to)
  string(TOUPPER "${CMAKE_BUILD_TYPE}" config)
  foreach(property IN LISTS ARGN ITEMS LINK_LIBRARIES INTERPROCEDURAL_OPTIMIZATION INTERPROCEDURAL_OPTIMIZATION_${config})
    get_property(is_set TARGET ${from} PROPERTY ${property} SET)
    if(is_set)
      get_target_property(value ${from} ${property})
      set_property(TARGET ${to} PROPERTY ${property} "${value}")
    endif()
  endforeach()
endfunction()

cmake_policy(POP)
