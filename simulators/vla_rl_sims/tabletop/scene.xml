<!-- A Franka Panda on a table whose top is z = 0. Each suite adds its props.
     Link frames, joint ranges and torque limits are Franka's published ones; shapes and inertias are not. -->
<mujoco model="tabletop">
  <compiler angle="radian" autolimits="true"/>
  <option integrator="implicitfast" tolerance="1e-6" jacobian="dense"/>
  <size memory="1M"/>
  <statistic extent="1"/>
  <visual>
    <headlight ambient="0.42 0.42 0.42" diffuse="0.22 0.22 0.22"/>
    <map znear="0.01"/>
  </visual>
  <asset>
    <texture type="skybox" builtin="flat" rgb1="0.76 0.8 0.84" rgb2="0.76 0.8 0.84" width="2" height="12"/>
  </asset>
  <default>
    <!-- Stiff contacts: a 20 N grip must not sink into a 50 g cube. -->
    <geom contype="0" conaffinity="0" solimp="0.99 0.999 0.001" rgba="0.94 0.94 0.95 1"/>
    <default class="band"><geom type="cylinder" mass="0" rgba="0.16 0.16 0.18 1"/></default>
    <default class="leg"><geom type="box" size="0.025 0.025 0.35" rgba="0.3 0.3 0.32 1"/></default>
    <!-- Props touch everything, the hand touches props and the table, and the arm touches nothing. -->
    <default class="prop"><geom type="box" contype="1" conaffinity="3"/></default>
    <default class="hand"><geom type="box" contype="2" conaffinity="0"/></default>
    <!-- Damping is the torque limit over the speed limit, so no servo drives a joint past its speed.
         Stops are soft, so they begin a margin early. -->
    <default class="shoulder">
      <joint armature="0.1" damping="40" margin="0.05"/>
      <position kp="650" forcerange="-87 87"/>
    </default>
    <default class="wrist">
      <joint armature="0.1" damping="4.6" margin="0.05"/>
      <position kp="75" forcerange="-12 12"/>
    </default>
    <default class="finger">
      <joint type="slide" axis="0 1 0" range="0 0.04" armature="1" damping="120"/>
      <position kp="3000" forcerange="-20 20"/>
    </default>
  </default>
  <worldbody>
    <light directional="true" dir="-0.35 0.3 -1" diffuse="0.48 0.47 0.45"/>
    <camera name="scene" pos="1.0 0 0.56" xyaxes="0 1 0 -0.71 0 0.704" fovy="38"/>
    <camera name="audience" pos="1.3 0.72 0.76" xyaxes="-0.6 0.8 0 -0.3 -0.225 0.927" fovy="42"/>
    <geom name="table" type="box" pos="0.32 0 -0.02" size="0.52 0.5 0.02" rgba="0.68 0.55 0.42 1"/>
    <geom name="table_top" type="plane" size="1 1 1" group="3" contype="0" conaffinity="3"/>
    <geom name="floor" type="plane" pos="0 0 -0.74" size="3 3 1" rgba="0.5 0.53 0.57 1"/>
    <geom class="leg" pos="0.78 0.44 -0.39"/>
    <geom class="leg" pos="0.78 -0.44 -0.39"/>
    <geom class="leg" pos="-0.14 0.44 -0.39"/>
    <geom class="leg" pos="-0.14 -0.44 -0.39"/>
    <geom type="box" pos="-0.04 0 0.025" size="0.11 0.085 0.025"/>
    <geom type="cylinder" fromto="0 0 0 0 0 0.14" size="0.066"/>
    <geom class="band" fromto="0 0 0.14 0 0 0.152" size="0.06"/>
    <body name="link1" pos="0 0 0.333" gravcomp="1">
      <joint name="joint1" class="shoulder" range="-2.8973 2.8973"/>
      <geom type="capsule" fromto="0 0 -0.15 0 -0.03 0" size="0.057" mass="4.97"/>
      <body name="link2" quat="1 -1 0 0" gravcomp="1">
        <joint name="joint2" class="shoulder" range="-1.7628 1.7628"/>
        <geom type="capsule" fromto="0 0 -0.055 0 0 0.055" size="0.062" mass="0.3"/>
        <geom class="band" fromto="0 0 -0.006 0 0 0.006" size="0.064"/>
        <geom type="capsule" fromto="0 0 0.03 0 -0.17 0" size="0.055" mass="0.35"/>
        <body name="link3" pos="0 -0.316 0" quat="1 1 0 0" gravcomp="1">
          <joint name="joint3" class="shoulder" range="-2.8973 2.8973"/>
          <geom class="band" fromto="0 0 -0.128 0 0 -0.116" size="0.055"/>
          <geom type="capsule" fromto="0 0 -0.1 0.0825 0.03 0" size="0.052" mass="3.23"/>
          <body name="link4" pos="0.0825 0 0" quat="1 1 0 0" gravcomp="1">
            <joint name="joint4" class="shoulder" range="-3.0718 -0.0698"/>
            <geom type="capsule" fromto="0 0 -0.045 0 0 0.045" size="0.056" mass="1.8"/>
            <geom class="band" fromto="0 0 -0.006 0 0 0.006" size="0.058"/>
            <geom type="capsule" fromto="0 0 0.03 -0.0825 0.1 0" size="0.052" mass="1.79"/>
            <body name="link5" pos="-0.0825 0.384 0" quat="1 -1 0 0" gravcomp="1">
              <joint name="joint5" class="wrist" range="-2.8973 2.8973"/>
              <geom class="band" fromto="0 0 -0.266 0 0 -0.254" size="0.054"/>
              <geom type="capsule" fromto="0 0 -0.24 0 0.01 -0.19" size="0.05" mass="0.5"/>
              <geom type="capsule" fromto="0 0.025 -0.18 0 0.065 0" size="0.036" mass="0.73"/>
              <body name="link6" quat="1 1 0 0" gravcomp="1">
                <joint name="joint6" class="wrist" range="-0.0175 3.7525"/>
                <geom type="capsule" fromto="0 0 -0.06 0 0 0.005" size="0.046" mass="0.9"/>
                <geom type="capsule" fromto="0 0 0 0.088 0 0" size="0.04" mass="0.77"/>
                <body name="link7" pos="0.088 0 0" quat="1 1 0 0" gravcomp="1">
                  <joint name="joint7" class="wrist" range="-2.8973 2.8973"/>
                  <geom type="capsule" fromto="0 0 -0.015 0 0 0.055" size="0.044" mass="0.74"/>
                  <geom class="band" fromto="0 0 0.07 0 0 0.107" size="0.04"/>
                  <body name="hand" pos="0 0 0.107" euler="0 0 -0.7853981633974483" gravcomp="1">
                    <geom class="hand" pos="0 0 0.031" size="0.026 0.098 0.031" mass="0.73"/>
                    <site name="tool" pos="0 0 0.1034"/>
                    <camera name="wrist" pos="0.065 0 0.035" xyaxes="0 1 0 0.866 0 0.5" fovy="85"/>
                    <body name="left_finger" pos="0 0 0.0584" gravcomp="1">
                      <joint name="left_finger" class="finger"/>
                      <geom name="left_pad" class="hand" pos="0 0.006 0.027" size="0.01 0.006 0.027" mass="0.015" rgba="0.2 0.2 0.22 1"/>
                    </body>
                    <body name="right_finger" pos="0 0 0.0584" quat="0 0 0 1" gravcomp="1">
                      <joint name="right_finger" class="finger"/>
                      <geom name="right_pad" class="hand" pos="0 0.006 0.027" size="0.01 0.006 0.027" mass="0.015" rgba="0.2 0.2 0.22 1"/>
                    </body>
                  </body>
                </body>
              </body>
            </body>
          </body>
        </body>
      </body>
    </body>
    <!-- props -->
  </worldbody>
  <equality>
    <joint joint1="left_finger" joint2="right_finger" solimp="0.99 0.999 0.001"/>
  </equality>
  <actuator>
    <position class="shoulder" joint="joint1"/>
    <position class="shoulder" joint="joint2"/>
    <position class="shoulder" joint="joint3"/>
    <position class="shoulder" joint="joint4"/>
    <position class="wrist" joint="joint5"/>
    <position class="wrist" joint="joint6"/>
    <position class="wrist" joint="joint7"/>
    <position class="finger" joint="left_finger"/>
    <position class="finger" joint="right_finger"/>
  </actuator>
</mujoco>
