<package format="3">
  <name>controller_manager_msgs</name>
  <version>0.0.0</version>
  <description>For tests only: the parts of ros2_control's interfaces that vla-rl uses.</description>
  <maintainer email="nobody@example.org">vla-rl</maintainer>
  <license>Apache-2.0</license>
  <member_of_group>rosidl_interface_packages</member_of_group>
</package>
