# Builds the project's msg, srv and action folders against the wheels. DEPENDS names the packages whose types they use.

# Of ament_cmake_ros the generators need only this setting, and it would bring test frameworks.
set(BUILD_SHARED_LIBS ON)
set(ament_cmake_ros_DIR ${CMAKE_BINARY_DIR}/empty)
file(WRITE ${ament_cmake_ros_DIR}/ament_cmake_rosConfig.cmake "")

foreach(package ament_cmake rosidl_cmake rosidl_generator_type_description rosidl_generator_c
    rosidl_typesupport_fastrtps_c rosidl_typesupport_introspection_c rosidl_typesupport_c rosidl_generator_py)
  find_package(${package} REQUIRED)
endforeach()

# The wheels name Python's headers where they were on the machine that built them.
foreach(package ${DEPENDS} action_msgs builtin_interfaces service_msgs unique_identifier_msgs)
  find_package(${package} REQUIRED)
  set_target_properties(${package}::${package}__rosidl_generator_py PROPERTIES INTERFACE_INCLUDE_DIRECTORIES "")
endforeach()

file(GLOB files RELATIVE ${CMAKE_SOURCE_DIR} msg/* srv/* action/*)
rosidl_generate_interfaces(${PROJECT_NAME} ${files} DEPENDENCIES ${DEPENDS})
ament_package()
