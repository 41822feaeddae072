cmake_minimum_required(VERSION 3.20)
project(franka_msgs)
set(DEPENDS std_msgs geometry_msgs sensor_msgs)
include(../generate.cmake)
