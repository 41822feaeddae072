cmake_minimum_required(VERSION 3.20)
project(controller_manager_msgs)
set(DEPENDS builtin_interfaces lifecycle_msgs)
include(../generate.cmake)
