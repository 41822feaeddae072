<package format="3">
  <name>franka_msgs</name>
  <version>0.0.0</version>
  <description>For tests only: the parts of franka_ros2's interfaces that vla-rl uses.</description>
  <maintainer email="nobody@example.org">vla-rl</maintainer>
  <license>Apache-2.0</license>
  <depend>action_msgs</depend>
  <member_of_group>rosidl_interface_packages</member_of_group>
</package>
